"""The `python` tool: an interpreter in a sandbox, which keeps its state until the episode ends."""

import json

from rollbook import plugins
from rollbook.errors import ConfigError
from rollbook.sandbox.interpreter import Interpreter, ProgramEnded, open_sandbox


class Python:
    """Each episode has one instance. Its sandbox starts at the first call."""

    def __init__(self, timeout: float = 10.0, sandbox: plugins.Spec = "bubblewrap") -> None:
        if timeout <= 0:
            raise ConfigError(f"The python tool needs a timeout above 0, not {timeout}.")
        self._timeout = timeout
        self._sandbox = open_sandbox(sandbox)
        self._interpreter: Interpreter | None = None

    def python(self, code: str) -> str:
        """Run Python code, and return its output and the value of its last line. Variables persist between calls.

        Args:
            code: The code to run.
        """
        self._interpreter = self._interpreter or Interpreter(self._sandbox, "notebook")
        self._interpreter.reset_clock()
        try:
            output = json.loads(self._interpreter.ask(json.dumps(code).encode(), self._timeout))
        except (ProgramEnded, ValueError) as error:
            self.close()
            reason = error if isinstance(error, ProgramEnded) else "the program broke its interpreter"
            raise RuntimeError(f"{reason}. Its variables and files are lost.") from None
        return str(output).rstrip("\n") or "(no output)"

    def close(self) -> None:
        interpreter, self._interpreter = self._interpreter, None
        if interpreter:
            interpreter.close()
