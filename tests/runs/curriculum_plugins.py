import os
import signal
import time
from pathlib import Path

from rollbook.data.curriculum import Curriculum


class DiesInADraw(Curriculum):
    """It kills its explorer in the middle of a draw that has a history, if the file `trigger` exists."""

    trigger: Path

    def __call__(self, task, history, rng):
        if history and self.trigger.exists():
            self.trigger.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__call__(task, history, rng)


def slow_tasks():
    time.sleep(600)
    yield {}
