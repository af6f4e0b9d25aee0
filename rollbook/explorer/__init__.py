"""The side that generates. `loop` is the place to start reading."""
