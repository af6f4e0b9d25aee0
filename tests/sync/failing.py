"""Components that fail: at sharing memory in the process that loads them, as a container can, or at a step."""

import errno

from rollbook.explorer.engines import Torch
from rollbook.sync import shared_memory
from rollbook.trainer.algorithms.grpo import GRPO
from rollbook.trainer.learner import NonFinite
from tests.plugins import NotingGRPO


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


class FirstBatchIsNonFinite(NotingGRPO):
    def weights(self, groups):
        weights = super().weights(groups)
        if any(group.id == "train:0:0" for group in groups):
            raise NonFinite("the loss is not finite")
        return weights
