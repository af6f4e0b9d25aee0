"""Exchange lines of JSON with Rollbook, over streams that a program's `print` and `input` do not touch."""

import json
import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow down every start.
if TYPE_CHECKING:
    from typing import Any


class Channel:
    """Takes over standard input and output, and leaves /dev/null in their place."""

    def __init__(self) -> None:
        self._input, self._output = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
        null = os.open(os.devnull, os.O_RDWR)
        for fd in (0, 1, 2):
            os.dup2(null, fd)
        self._unread = sys.stdin.buffer.read()  # This arrived together with the guest's source.

    def receive(self) -> "Any":
        """Return the next message, or None at the end."""
        line, self._unread = self._unread, b""
        if not line.endswith(b"\n"):
            line += self._input.readline()
        return json.loads(line) if line else None

    def send(self, message: object) -> None:
        print(json.dumps(message), file=self._output, flush=True)
