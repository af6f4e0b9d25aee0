"""The side that learns. `loop` is the place to start reading."""
