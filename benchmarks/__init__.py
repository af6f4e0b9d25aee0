"""Scripts that print figures and assert none. Run each from the repository's root: `python -m benchmarks.NAME`."""
