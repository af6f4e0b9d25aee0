"""The `rollbook` command: wiring only."""
