"""A reader and an owner of shared weights as processes that can be killed, on any device."""

import os
from pathlib import Path

import torch

from rollbook.policy.checksum import checksum
from rollbook.policy.state_dict import trainable_state_dict
from rollbook.sync import ipc_transport
from rollbook.sync.weights import WeightsRef
from tests.project import forks


def network(seed, device="cpu"):
    """Build a module with a transposed weight, two views of one storage, an integer buffer and an empty one."""
    torch.manual_seed(seed)
    module = torch.nn.Sequential(torch.nn.Linear(300, 2000), torch.nn.Linear(5, 5)).to(device, torch.bfloat16)
    flat = torch.randn(30, device=device)
    module[1].weight.data, module[1].bias.data = flat[5:].view(5, 5).T, flat[:5]
    module.register_buffer("count", torch.tensor(seed, device=device))
    module.register_buffer("nothing", torch.zeros(0, 3, device=device))
    return module


def offered(exporter, folder, module):
    offered_checksum = exporter.offer({name: tensor.detach() for name, tensor in trainable_state_dict(module).items()})
    return WeightsRef(1, shared_in=str(folder), offer_id=exporter.offer_id, checksum=offered_checksum)


class Reader:
    def __init__(self, device):
        self._module = network(0, device)

    def load(self, weights):
        weights.fetch()(self._module)
        return self.checksum()

    def read(self, weights):
        return checksum(dict(weights.read()))

    def checksum(self):
        return checksum(trainable_state_dict(self._module))

    def signal_itself_while_mapped(self, weights, signal_number):
        with ipc_transport._mapped(Path(weights.shared_in), weights.offer_id):
            os.kill(os.getpid(), signal_number)


class Owner:
    def __init__(self, folder, device):
        self._folder, self._device, self._exporter = folder, device, ipc_transport.Exporter(folder, None)

    def offer(self, seed):
        return offered(self._exporter, self._folder, network(seed, self._device))


class Remote:
    """A proxy for an object that lives in a process of its own."""

    def __init__(self, kind, *arguments):
        self._pipe, other_end = forks.Pipe()
        self.process = forks.Process(target=_serve, args=(other_end, kind, arguments), daemon=True)
        self.process.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def send(self, method, *arguments):
        self._pipe.send((method, arguments))

    def call(self, method, *arguments):
        self.send(method, *arguments)
        assert self._pipe.poll(60)
        if isinstance(result := self._pipe.recv(), Exception):
            raise result
        return result

    def kill(self):
        self.process.kill()
        self.process.join()


def _serve(pipe, kind, arguments):
    served = kind(*arguments)
    while True:
        method, arguments = pipe.recv()
        try:
            pipe.send(getattr(served, method)(*arguments))
        except Exception as error:
            pipe.send(error)
