"""`pytest tests/fuzz --hypothesis-profile hunt` tries many new random examples, in place of the few seeded ones."""

from hypothesis import HealthCheck, settings

settings.register_profile(
    "hunt", derandomize=False, deadline=None, max_examples=2000, database=None, suppress_health_check=list(HealthCheck)
)
