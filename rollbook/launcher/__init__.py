"""The work behind the commands: start and supervise workers, open a run's buffer, evaluate, replay and import."""
