"""What can be learned from a stored run. Nothing here writes to the run that it reads."""
