"""Inspects, rescores and replays a stored run. Nothing here writes to the run that it reads."""
