"""Weights as files, `weights/<version>.safetensors`, for the `checkpoint` method and for a run's last version."""

import contextlib
import fcntl
import json
from collections.abc import Collection, Iterator
from pathlib import Path

from rollbook.policy.checksum import Checksum, as_bytes
from rollbook.policy.state_dict import Tensors, write_tensors
from rollbook.utils import atomic_io


class WeightFiles:
    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / "weights"
        self._own: set[Path] = set()  # written by this process, and so laid out as the next will be

    def path(self, version: int) -> Path:
        return self.folder / f"{version:06d}.safetensors"

    def write(self, version: int, tensors: Tensors, needed: Collection[int], durable: bool) -> str:
        """Return the checksum. A file that is no longer `needed` is written over, since new pages cost far more."""
        spare = next(iter(self._own - set(map(self.path, needed))), None)
        with atomic_io.atomic_path(self.path(version), durable=durable) as partial:
            checksum = (spare and _overwrite(spare, partial, tensors)) or write_tensors(tensors, partial)
        self._own = self._own - {spare} | {self.path(version)}
        return checksum

    def remove_all_but(self, versions: Collection[int]) -> None:
        for path in set(self.folder.glob("*.safetensors")) - set(map(self.path, versions)):
            path.unlink()
            self._own.discard(path)

    @contextlib.contextmanager
    def reading(self, version: int) -> Iterator[None]:
        """Keeps a file from being written over, even if its reader is so slow that the run gives it up for dead."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # it is gone, as reading it will tell, or locks do not work here
                fcntl.flock(stack.enter_context(self.path(version).open("rb")), fcntl.LOCK_SH)
            yield


def _overwrite(spare: Path, new: Path, tensors: Tensors) -> str | None:
    """Return the checksum, or None if `spare` is being read."""
    checksum = Checksum()
    with contextlib.ExitStack() as stack:
        try:
            fcntl.flock(file := stack.enter_context(spare.open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return None
        spare.rename(new)
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        for name, tensor in tensors.items():
            file.seek(8 + length + header[name]["data_offsets"][0])
            file.write(as_bytes(tensor).cpu().numpy().data)
            checksum.add(name, tensor)
    return checksum.value()
