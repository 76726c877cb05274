"""How right a model was: its metrics on labelled rows, late labels, and estimates where there are none."""
