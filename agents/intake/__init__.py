"""What other systems record of a call, turned into our halves."""
