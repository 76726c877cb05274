"""Labels: their files, their join to calls, and how well the predictions meet them."""
