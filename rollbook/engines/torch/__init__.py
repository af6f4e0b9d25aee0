"""The built-in engine, for a CPU or a GPU. Start with `engine.py`."""
