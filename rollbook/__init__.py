"""RL fine-tuning built around an experience buffer. This module exports the public Python API."""

from rollbook.buffer import Buffer, Lease, open_buffer
from rollbook.errors import LeaseLost, RollbookError
from rollbook.experience import Experience, Group, Task

__all__ = ["Buffer", "Experience", "Group", "Lease", "LeaseLost", "RollbookError", "Task", "open_buffer"]
