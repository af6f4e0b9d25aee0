"""The systems that the benchmarks compare. Each runs in a process of its own."""
