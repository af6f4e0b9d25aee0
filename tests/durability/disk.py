"""Build what a disk may hold after a power cut.

Only two things are certain: a file has the data that it had at its last sync, and a folder has the entries that it had
at its last sync. Syncing a file does not sync its name. Any later change may or may not have reached the disk.
"""

import random
import shutil
from dataclasses import dataclass, field
from pathlib import Path

BLOCK = 4096


def _synced(synced, live, rng):
    return synced


def _live(synced, live, rng):
    return live


def _either(synced, live, rng):
    return rng.choice([synced, live])


def _torn(synced, live, rng):
    """The changes have reached the disk up to some byte."""
    cut = rng.randint(len(synced) if live.startswith(synced) else 0, len(live))
    return live[:cut] + synced[cut:]


def _some_blocks(synced, live, rng):
    """Any of the changed blocks have reached the disk. A new block that has not reads as zeros."""
    size = rng.choice([len(synced), len(live)])
    versions = synced.ljust(size, b"\0"), live + synced[len(live) :]
    return b"".join(rng.choice(versions)[start : start + BLOCK] for start in range(0, size, BLOCK))[:size]


# Each kind of loss has a function that chooses a folder's entries, and one that chooses a file's data.
LOSSES = {
    "everything unsynced is lost": (_synced, _synced),
    "names are kept and data is lost": (_live, _synced),
    "files have torn tails": (_live, _torn),
    "some folders and blocks are kept": (_either, _some_blocks),
}


@dataclass(frozen=True)
class CrashPoint:
    """The moment just before a sync takes effect, which is when the most is at risk."""

    number: int
    syncing: Path | None  # It is None after the program has ended.
    output: str = field(repr=False)  # what the program has printed, and so acknowledged, by now
    root: int = field(repr=False)
    live: dict = field(repr=False)  # By inode: a file's bytes, or a folder's inodes by name, as programs see them.
    synced: dict = field(repr=False)  # the same, as of each inode's last sync


class Disk:
    """Replaces the contents of a recorded folder with what a power cut leaves of them."""

    def __init__(self, root, points):
        self.root, self.points = root, points
        self._folders = {inode for point in points for inode, node in point.live.items() if isinstance(node, dict)}

    def cut_power(self, point, loss):
        shutil.rmtree(self.root)
        self._write(self.root, point.root, point, LOSSES[loss], random.Random(f"{point.number} {loss}"))

    def _write(self, path, inode, point, choosers, rng):
        choose_entries, choose_data = choosers
        if inode not in self._folders:
            synced = point.synced.get(inode, b"")
            live = point.live.get(inode, synced)
            path.write_bytes(synced if synced == live else choose_data(synced, live, rng))
            return
        path.mkdir()
        entries = choose_entries(point.synced.get(inode, {}), point.live.get(inode, {}), rng)
        for name in sorted(entries):
            self._write(path / name, entries[name], point, choosers, rng)

    def check(self, check, cuts):
        """Cut the power at each of these pairs of a point and a kind of loss, and call `check` with the point."""
        for point, loss in cuts:
            self.cut_power(point, loss)
            try:
                check(point)
            except Exception as error:
                raise AssertionError(f"After a power cut at {point}, where {loss}: {error!r}") from error

    def cuts(self, is_thorough=lambda point: True):
        """Pair the points that `is_thorough` selects with every kind of loss, and each of the others with one."""
        return [
            (point, loss)
            for point in self.points
            for position, loss in enumerate(LOSSES)
            if is_thorough(point) or position == point.number % len(LOSSES)
        ]
