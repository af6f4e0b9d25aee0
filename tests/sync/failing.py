"""Components that make memory sharing fail in the process that loads them, as a container can."""

import errno

from rollbook.explorer.engines import Torch
from rollbook.sync import shared_memory
from rollbook.trainer.algorithms.grpo import GRPO


def _refuse(_):
    raise OSError(errno.EPERM, "Operation not permitted")


class CannotAttach(Torch):
    def start(self, config):
        shared_memory.attach = _refuse
        return super().start(config)


class CannotExport(GRPO):
    def weights(self, groups):
        shared_memory.export = _refuse
        return super().weights(groups)
