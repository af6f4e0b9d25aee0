"""Scripts that measure performance and assert nothing. Run one from the repo root: `python -m benchmarks.NAME`."""
