"""Measure how long `sync.method: nccl` takes to reach 1 and 8 explorers, each on its own rate-limited link.

The trainer and every explorer get a network namespace, joined to one bridge by a link that `tc` limits in both
directions. The trainer's link has the same limit as the others, so sending one copy to each explorer would take eight
times as long. All of it lies inside a new namespace, and the machine's interfaces are not touched. It needs Linux, and
root or user namespaces. Without GPUs this measures the chain over TCP, and not NCCL.
"""

import argparse
import ctypes
import multiprocessing
import os
import subprocess
import sys
import time
from multiprocessing.connection import Connection
from statistics import median

import torch

from benchmarks.measuring import Ratio, print_ratios, print_table
from rollbook.sync.nccl_transport import Sender
from rollbook.sync.weights import CPU, WeightsRef

EXPLORERS = 8
CLONE_NEWNET = 0x40000000


def enter_a_new_namespace() -> None:
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot make a network namespace")


def run(*commands: str) -> None:
    for command in commands:
        subprocess.run(command.split(), check=True)


def limit(interface: str, megabits: int) -> str:
    return f"tc qdisc add dev {interface} root tbf rate {megabits}mbit burst 256kb latency 50ms"


def node(number: int, options: argparse.Namespace, pipe: Connection) -> None:
    """Join the network, and then offer each version (node 0) or load each reference that comes through the pipe."""
    torch.set_num_threads(1)
    enter_a_new_namespace()
    pipe.send("in a namespace")
    pipe.recv()
    host = f"10.0.0.{number + 1}"
    run("ip link set lo up", f"ip addr add {host}/24 dev eth0", "ip link set eth0 up", limit("eth0", options.megabits))
    sender = Sender(host, CPU, os.urandom(16).hex()) if number == 0 else None
    tensors = {str(index): torch.rand(2**18) for index in range(options.megabytes if sender else 0)}
    pipe.send("ready")
    while True:
        if sender:
            version, explorer_ids = pipe.recv()
            checksum = sender.offer(version, tensors.items())
            sender.keep([version], explorer_ids)
            pipe.send({"version": version, "address": sender.address, "key": sender.key, "checksum": checksum})
        else:
            pipe.send(sum(tensor.nbytes for _, tensor in WeightsRef(**pipe.recv(), explorer_id=str(number)).read()))


def start_nodes(options: argparse.Namespace) -> list[Connection]:
    enter_a_new_namespace()
    run("ip link add switch type bridge", "ip link set switch up")
    pipes = []
    for number in range(1 + EXPLORERS):
        pipe, other_end = multiprocessing.Pipe()
        process = multiprocessing.get_context("fork").Process(target=node, args=(number, options, other_end))
        process.daemon = True
        process.start()
        other_end.close()
        pipe.recv()
        run(f"ip link add port{number} type veth peer name eth0 netns {process.pid}")
        run(f"ip link set port{number} master switch up", limit(f"port{number}", options.megabits))
        pipe.send("linked")
        pipe.recv()
        pipes.append(pipe)
    return pipes


def time_sync(trainer: Connection, explorers: list[Connection], version: int) -> float:
    """Return the seconds from the start of the offer until the last explorer has verified its checksum."""
    start = time.monotonic()
    trainer.send((version, [str(number + 1) for number in range(len(explorers))]))
    announcement = trainer.recv()
    for explorer in explorers:
        explorer.send(announcement)
    for explorer in explorers:
        explorer.recv()
    return time.monotonic() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=256, help="the size of the weights, in MiB")
    parser.add_argument("--megabits", type=int, default=400, help="the rate of each link, per second")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if os.geteuid():
        os.execvp("unshare", ["unshare", "--map-root-user", sys.executable, "-m", "benchmarks.fan_out", *sys.argv[1:]])
    trainer, *explorers = start_nodes(options)
    seconds = {}
    for count in (1, EXPLORERS):
        versions = range(count * options.repeats, (count + 1) * options.repeats)
        seconds[count] = median(time_sync(trainer, explorers[:count], version) for version in versions)
    one_copy = options.megabytes * 2**20 * 8 / (options.megabits * 1e6)
    rows = [(str(count), f"{value:.2f}", f"{value / one_copy:.2f}") for count, value in seconds.items()]
    print_table(("explorers", "seconds", "as copies at the link's rate"), rows)
    print_ratios([Ratio(f"time for {EXPLORERS} explorers over one", seconds[EXPLORERS] / seconds[1], 2, at_most=True)])


if __name__ == "__main__":
    main()
