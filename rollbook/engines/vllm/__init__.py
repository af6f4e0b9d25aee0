"""The vLLM engine. `engine.py` has the logic, and reaches vLLM through `in_process.py` or `http_client.py`."""
