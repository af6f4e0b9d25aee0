"""Plugins for the sync tests. Some fail to share memory, as a container can, and others pause or observe a run."""

import errno
import os
import time
from pathlib import Path

from rollbook.engines import TorchEngineConfig
from rollbook.policy.checksum import checksum
from rollbook.policy.state_dict import trainable_state_dict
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


class ChecksumEngine(TorchEngineConfig):
    """After each load, writes the checksum of the model that it samples from to `<folder>/<pid>-<version>`."""

    folder: str

    def start(self, config):
        engine = super().start(config)
        load = engine.load

        async def load_and_record(weights):
            await load(weights)
            path = Path(self.folder, f"{os.getpid()}-{engine.version}")
            path.write_text(checksum(trainable_state_dict(engine._policy.module)))

        engine.load = load_and_record
        return engine


class PausingGRPO(GRPO):
    """Once the checkpoint `after` has been started, the next step waits until the path `until` exists."""

    after: str
    until: str

    def weights(self, groups):
        checkpoint = Path(self.after)
        being_written = checkpoint.with_name(f".{checkpoint.name}.partial")
        while (being_written.exists() or checkpoint.exists()) and not os.path.exists(self.until):
            time.sleep(0.01)
        return super().weights(groups)


class FirstBatchIsNonFinite(NotingGRPO):
    def weights(self, groups):
        weights = super().weights(groups)
        if any(group.id == "train:0:0" for group in groups):
            raise NonFiniteError("the loss is not finite")
        return weights
