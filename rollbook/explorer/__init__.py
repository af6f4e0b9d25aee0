"""The explorer, the worker that generates and scores rollouts. Start reading at `loop.py`."""
