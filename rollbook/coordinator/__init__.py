"""A run's control state, kept in its buffer: who is alive, which tasks are out, and which steps are done."""
