"""The trainer and the explorer of a run that is about to be killed."""

import re
import signal
import time

from tests.chaos.plugins import MARKS_VARIABLE

COMMANDS = ("train", "explore")
_REPORTED_STEP = re.compile(r" trainer +step (\d+)")


class Workers:
    def __init__(self, project, settings):
        self._project, self._settings = project, settings
        self.marks = project.folder / "marks"
        self.marks.mkdir()
        self.processes = {}
        self.start(COMMANDS)

    def start(self, commands):
        for command in commands:
            variables = {MARKS_VARIABLE: str(self.marks)}
            self.processes[command] = self._project.start(command, *self._settings, variables=variables)

    def kill(self, commands):
        """Send SIGKILL to these workers, and return the ones that it ended. The others had finished the run."""
        for command in commands:
            self.processes[command].kill()
        for command in commands:
            self.processes[command].join()
            assert self.processes[command].exitcode in (0, -signal.SIGKILL), self._project.output()[-5000:]
        return [command for command in commands if self.processes[command].exitcode]

    def reported_step(self):
        """Return the last step that a trainer has printed. Unlike a query, this takes next to no time."""
        output = self._project.folder / "train.out"
        return max(map(int, _REPORTED_STEP.findall(output.read_text())), default=0) if output.exists() else 0

    def wait_for(self, condition, timeout, interval=0.02):
        """Return True once the condition holds, or False if the time is up or the trainer has finished."""
        deadline = time.monotonic() + timeout
        while not condition():
            assert not any(process.exitcode for process in self.processes.values()), self._project.output()[-5000:]
            if time.monotonic() > deadline or self.have_finished():
                return False
            time.sleep(interval)
        return True

    def wait_for_progress(self, condition):
        """Wait for something that a healthy run reaches, and fail if the run is stuck."""
        is_met = self.wait_for(condition, timeout=180)
        assert is_met or self.have_finished(), f"The run is stuck.\n{self._project.output()[-5000:]}"

    def have_finished(self):
        return self.processes["train"].exitcode == 0
