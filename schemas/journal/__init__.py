"""The journal's commits, and the segments that hold them."""
