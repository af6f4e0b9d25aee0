"""The built-in environments and games."""
