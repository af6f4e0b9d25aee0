"""Senders and receivers of the `nccl` transport for tests, and gloo standing in for NCCL."""

import contextlib
import tempfile

from torch import distributed

from rollbook.sync import nccl_group, nccl_transport
from rollbook.sync.weights import CPU, WeightsRef

SECRET = "a secret for the tests"


def sending(device=CPU):
    return contextlib.closing(nccl_transport.Sender("127.0.0.1", device, SECRET))


def reference(sender, version, **fields):
    return WeightsRef(version, address=sender.address, key=sender.key, **fields)


class GlooBackend:
    """Connects in its first collective, by an id that rank 0 puts in its store, as torch's NCCL backend does."""

    def __init__(self, store, rank, size, folder):
        self._store, self._rank, self._size, self._folder, self._group = store, rank, size, folder, None

    def broadcast(self, data, root):
        if self._group is None:
            if self._rank == 0:
                self._store.set("0", tempfile.mkdtemp(dir=self._folder).encode())
            options = distributed.ProcessGroupGloo._Options()
            options._devices = [distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
            store = distributed.FileStore(f"{self._store.get('0').decode()}/store")
            self._group = distributed.ProcessGroupGloo(store, self._rank, self._size, options)
        return self._group.broadcast(data, root)

    def abort(self):
        _ABANDONED.append(self._group)  # gloo cannot abort, and freeing a group would wait for its work.


_ABANDONED = []


def pretend_to_have_a_gpu(name, folder):
    nccl_group.gpu_id = lambda device: name
    nccl_group._new_backend = lambda store, rank, size, host: GlooBackend(store, rank, size, folder)
