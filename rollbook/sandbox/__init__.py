"""Run a model's code in a sandbox. docs/code.md says what the built-in one does and does not protect against."""

from rollbook.sandbox.base import Sandbox, SandboxError, Usage
from rollbook.sandbox.interpreter import Result, run

__all__ = ["Result", "Sandbox", "SandboxError", "Usage", "run"]
