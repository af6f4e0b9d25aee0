"""A program that uses a buffer, and prints a line whenever a call has returned."""

import os
import sys

import numpy as np

from rollbook import open_buffer
from rollbook.buffer.storages.sqlite import SqliteStorage
from tests.records import group

# With `keep_steps=0`, an ack deletes the group, its image unless another group has it too, and then its segment.
CALLS = [("put", [0, 1]), ("ack", 1), ("put", [2]), ("reward", 2), ("ack", 1), ("put", [3, 4]), ("ack", 2)]
UNREWARDED, LATE_REWARD = 2, 0.5


def numbered(number, is_rewarded=False):
    image = np.random.default_rng(number % 3).integers(256, size=(48, 48, 3), dtype=np.uint8)
    reward = 1.0 if number != UNREWARDED else LATE_REWARD if is_rewarded else None
    return group(number, [reward], episode_id=f"episode {number}", inputs={"image/0": image})


def waiting_after(call_count):
    """Return the groups that wait in the buffer after that many of the calls."""
    numbers, calls = [], CALLS[:call_count]
    for name, argument in calls:
        numbers = numbers + argument if name == "put" else numbers[argument:] if name == "ack" else numbers
    return [numbered(number, ("reward", number) in calls) for number in numbers]


def disable_syncs(of):
    """Take away one kind of sync, so that a test can show that its loss is noticed."""
    if of == "database":
        begin = SqliteStorage._begin
        SqliteStorage._begin = lambda storage, writes, durable: begin(storage, writes, False)
    else:
        fsync = os.fsync
        os.fsync = lambda descriptor: None if os.path.isdir(descriptor) == (of == "folders") else fsync(descriptor)


def main(url, disabled=None):
    if disabled:
        disable_syncs(disabled)
    with open_buffer(url, keep_steps=0) as buffer:
        for number, (name, argument) in enumerate(CALLS, 1):
            if name == "put":
                buffer.put(map(numbered, argument))
            elif name == "reward":
                buffer.reward(f"episode {argument}", LATE_REWARD)
            else:
                buffer.lease(argument).ack()
            print(f"call {number} has returned", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
