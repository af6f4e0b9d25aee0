"""`rollbook.train`, `Run` and `open_run`: start a run from Python, follow it, and read its results."""
