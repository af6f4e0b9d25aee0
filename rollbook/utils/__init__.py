"""Small helpers for files, processes, threads and text. They depend on nothing in Rollbook but its errors."""
