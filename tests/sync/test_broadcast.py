"""The `nccl` transport: its chain over TCP, its secret, and its NCCL protocol with gloo in NCCL's place."""

import os
import signal
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import psutil
import pytest
import torch

from rollbook.errors import ConfigError
from rollbook.policy.checksum import checksum
from rollbook.policy.state_dict import WeightLoadError
from rollbook.sync import buckets, connections, nccl_group, nccl_transport, rendezvous
from rollbook.sync.connections import Connection
from tests.project import forks, until
from tests.sync.broadcasting import pretend_to_have_a_gpu, reference, sending


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 2**20)
    monkeypatch.setattr(connections, "STALL_SECONDS", 2.0)
    monkeypatch.setattr(nccl_transport, "GATHER_BYTES_PER_SECOND", 1)
    monkeypatch.setattr(nccl_transport, "MAX_GATHER_SECONDS", 30.0)


@pytest.fixture
def sender():
    with sending() as sender:
        yield sender


@pytest.fixture
def sent_copies(monkeypatch):
    """Return a list that gets the number of members each time that the trainer feeds a chain."""
    sizes, send = [], nccl_transport.Sender._send_by_chain

    def noting(sender, snapshot, members):
        sizes.append(len(members))
        send(sender, snapshot, members)

    monkeypatch.setattr(nccl_transport.Sender, "_send_by_chain", noting)
    return sizes


def weights(version, count=24):
    return {str(number): torch.arange(2.0**18) + number + version for number in range(count)}


def received_checksum(weights_ref, world_size=1):
    return checksum(dict(weights_ref.read(world_size=world_size)))


def test_tensors_of_any_type_and_size_arrive_as_they_were_when_offered(sender):
    torch.manual_seed(0)
    odd = {"flags": torch.rand(3) > 0.5, "one": torch.tensor(7), "half": torch.rand(5, 3).bfloat16().T}
    tensors = odd | {"large": torch.rand(400_000), "empty": torch.zeros(0, 4), "last": torch.rand(9).double()}
    tensors |= {"larger": torch.rand(500_000), "alone in a bucket": torch.zeros(0)}
    expected = {name: tensor.clone() for name, tensor in tensors.items()}
    sender.offer(1, tensors.items())
    tensors["large"] += 1
    for _ in range(2):
        torch.testing.assert_close(dict(reference(sender, 1).read()), expected, atol=0, rtol=0)
    sender.keep([2], [])
    with pytest.raises(WeightLoadError, match="no longer holds that version"):
        reference(sender, 1).fetch()


def test_one_copy_leaves_the_trainer_for_all_workers_and_a_late_explorer_gets_another(sender, sent_copies):
    expected = sender.offer(1, weights(1, 3).items())
    sender.keep([1], ["a", "b", "c"])
    with ThreadPoolExecutor(7) as threads:
        results = [threads.submit(received_checksum, reference(sender, 1, explorer_id=name)) for name in "ab"]
        two_servers = reference(sender, 1, explorer_id="c", servers=2)
        results += [threads.submit(received_checksum, two_servers, world_size=2) for _ in range(4)]
    assert {result.result() for result in results} == {expected}
    assert received_checksum(reference(sender, 1, explorer_id="late")) == expected
    assert sent_copies == [6, 1]


def _fail_midway(weights_ref, signal_number):
    for name, _ in weights_ref.read():
        if name == "2":
            os.kill(os.getpid(), signal_number)


@pytest.mark.parametrize(
    ("position", "signal_number"), [(0, signal.SIGKILL), (1, signal.SIGKILL), (2, signal.SIGKILL), (1, signal.SIGSTOP)]
)
def test_the_rest_of_a_chain_gets_the_version_when_a_member_fails(sender, position, signal_number, monkeypatch):
    expected = sender.offer(1, weights(1).items())
    sender.keep([1], ["0", "1", "2"])
    doomed = forks.Process(target=_fail_midway, args=(reference(sender, 1, explorer_id=str(position)), signal_number))
    results = []
    with ThreadPoolExecutor(2) as threads:
        for number in range(3):
            if number == 2:
                monkeypatch.setattr(nccl_transport, "MAX_GATHER_SECONDS", 0.1)  # This is for the retries.
            if number == position:
                doomed.start()
            else:
                results.append(threads.submit(received_checksum, reference(sender, 1, explorer_id=str(number))))
            until(lambda number=number: number == 2 or len(sender._waiting[1]) > number)
    doomed.kill()
    assert [result.result() for result in results] == [expected, expected]


def test_workers_that_cannot_reach_each_other_are_served_alone(sender, monkeypatch):
    connect = Connection.to

    def only_to_the_trainer(address, key):
        if address != sender.address:
            raise ConnectionRefusedError
        return connect(address, key)

    monkeypatch.setattr(Connection, "to", only_to_the_trainer)
    monkeypatch.setattr(nccl_transport, "MAX_GATHER_SECONDS", 0.3)
    expected = sender.offer(1, weights(1, 2).items())
    sender.keep([1], "abcde")
    with ThreadPoolExecutor(5) as threads:
        results = threads.map(received_checksum, [reference(sender, 1, explorer_id=name) for name in "abcde"])
    assert set(results) == {expected}


def test_the_weights_port_and_a_workers_port_need_the_secret(sender):
    expected = sender.offer(1, weights(1, 1).items())
    for wrong_key in ("", connections.key_for("another run's secret", sender.address)):
        with pytest.raises(WeightLoadError, match="same secret"):
            replace(reference(sender, 1), key=wrong_key).fetch()
    assert sender.key not in repr(reference(sender, 1))

    sender.keep([1], ["a", "b"])
    with ThreadPoolExecutor(2) as threads, pytest.MonkeyPatch.context() as patch:
        first = threads.submit(received_checksum, reference(sender, 1, explorer_id="a"))
        [member] = until(lambda: sender._waiting[1])
        listening = [entry.laddr for entry in psutil.Process().net_connections() if entry.status == "LISTEN"]
        assert {address.ip for address in listening} == {"127.0.0.1"}
        connect, refusals = Connection.to, []

        def with_a_wrong_key_for_workers(address, key):
            try:
                return connect(address, key if address == sender.address else "wrong")
            except PermissionError:
                refusals.append(address)
                raise

        patch.setattr(Connection, "to", with_a_wrong_key_for_workers)
        patch.setattr(nccl_transport, "MAX_GATHER_SECONDS", 0.1)
        assert received_checksum(reference(sender, 1, explorer_id="b")) == first.result() == expected
    assert refusals == [f"127.0.0.1:{member.request.relay_port}"]


def test_each_trainer_makes_a_private_secret_unless_the_environment_has_one(tmp_path, monkeypatch):
    first, second = (connections.create_secret(tmp_path) for _ in range(2))
    assert first != second == connections.read_secret(tmp_path)
    assert stat.S_IMODE(connections.secret_path(tmp_path).stat().st_mode) == 0o600
    monkeypatch.setenv(connections.SECRET_VARIABLE, "x" * 16)
    assert connections.create_secret(tmp_path / "none") == connections.read_secret(tmp_path / "none") == "x" * 16
    monkeypatch.setenv(connections.SECRET_VARIABLE, "short")
    with pytest.raises(ConfigError, match="at least 16"):
        connections.create_secret(tmp_path)


def test_the_deadline_for_connecting_is_set_before_any_group_and_other_settings_stay_with_their_group(monkeypatch):
    monkeypatch.setattr(os, "environ", {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"})
    rendezvous.survive_nccl_failures()
    assert os.environ["TORCH_NCCL_NONBLOCKING_TIMEOUT"] == "60"
    before = os.environ | {"NCCL_SOCKET_IFNAME": "lo"}
    constructor = mock.Mock(side_effect=lambda *_: os.environ.copy())
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", constructor, raising=False)
    assert nccl_group._new_backend(None, 0, 2, "127.0.0.1")["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "2"
    assert os.environ == before


def _worker_on_a_gpu(name, folder, pipe):
    """Load each reference that comes through the pipe. Answer with its checksum, or fail midway if told to."""
    pretend_to_have_a_gpu(name, folder)
    while True:
        weights_ref, signal_number = pipe.recv()
        if signal_number:
            _fail_midway(weights_ref, signal_number)
        pipe.send(received_checksum(weights_ref))


def _trainer_on_a_gpu(folder, pipes, results):
    """Publish five versions. The second reuses the group, and during the third and the fourth a worker fails."""
    pretend_to_have_a_gpu("trainer", folder)
    buckets.BUCKET_BYTES, nccl_group.TIMEOUT_SECONDS, nccl_transport.GATHER_BYTES_PER_SECOND = 2**20, 5.0, 1
    broadcast, threads, outcomes = nccl_group.NcclGroup.broadcast, set(), []

    def noting(group, data, peers):
        threads.add(threading.current_thread().name)
        nccl_transport.MAX_GATHER_SECONDS = 0.5  # A retry must not wait long for the worker that has failed.
        broadcast(group, data, peers)

    nccl_group.NcclGroup.broadcast = noting
    with sending() as sender:
        for version, signal_number in enumerate([None, None, signal.SIGKILL, signal.SIGSTOP, None]):
            expected = sender.offer(version, weights(version).items())
            sender.keep([version], list(pipes))
            victim = max(pipes) if signal_number else None
            for name, pipe in pipes.items():
                pipe.send((reference(sender, version, explorer_id=name), signal_number if name == victim else None))
            nccl_transport.MAX_GATHER_SECONDS = 60.0
            sender.broadcast()
            pipes.pop(victim, None)
            is_right = all(pipe.recv() == expected for pipe in pipes.values())
            outcomes.append((is_right, sender._group and (sender._group.id, sender._group.size)))
    results.put((outcomes, threads == {threading.current_thread().name}))


@pytest.mark.slow
def test_a_broadcast_keeps_its_group_and_survives_a_worker_that_dies_or_freezes(tmp_path):
    pipes, results = {name: forks.Pipe() for name in "abc"}, forks.Queue()
    ends = {name: end for name, (end, _) in pipes.items()}
    processes = [forks.Process(target=_worker_on_a_gpu, args=(name, tmp_path, pipes[name][1])) for name in pipes]
    processes.append(forks.Process(target=_trainer_on_a_gpu, args=(tmp_path, ends, results)))
    for process in processes:
        process.start()
    try:
        outcomes, only_on_the_main_thread = results.get(timeout=90)
    finally:
        for process in processes:
            process.kill()
    first, second, after_death, after_freeze, last = (group for _, group in outcomes)
    assert all(is_right for is_right, _ in outcomes) and only_on_the_main_thread
    assert first == second and first[1] == 4
    assert after_death is None and after_freeze is None and last[1] == 2
