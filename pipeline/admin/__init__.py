"""Commands for operators: verify, status, mend, replay and erase."""
