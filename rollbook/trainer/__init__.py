"""The trainer reads groups from the buffer, updates the weights and publishes them. Start reading at `loop`."""
