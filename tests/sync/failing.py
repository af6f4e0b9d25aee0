"""Components that fail: at sharing memory in the process that loads them, as a container can, or at a step."""

import errno

from rollbook.engines import TorchEngineConfig
from rollbook.sync import ipc_transport
from rollbook.trainer.algorithms.grpo import GRPO
from rollbook.trainer.learner import NonFiniteError
from tests.plugins import NotingGRPO


def _refuse(_):
    raise OSError(errno.EPERM, "Operation not permitted")


class CannotAttach(TorchEngineConfig):
    def start(self, config):
        ipc_transport.attach_storage = _refuse
        return super().start(config)


class CannotExport(GRPO):
    def weights(self, groups):
        ipc_transport.export_storage = _refuse
        return super().weights(groups)


class FirstBatchIsNonFinite(NotingGRPO):
    def weights(self, groups):
        weights = super().weights(groups)
        if any(group.id == "train:0:0" for group in groups):
            raise NonFiniteError("the loss is not finite")
        return weights
