"""The `checkpoint` transport: weights go in `weights/<version>.safetensors`. A run's last version always does."""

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
        self._written: set[Path] = set()  # This process wrote these, so they have the layout that the next will have.

    def path(self, version: int) -> Path:
        return self.folder / f"{version:06d}.safetensors"

    def write(self, version: int, tensors: Tensors, needed: Collection[int], durable: bool) -> str:
        """Write a version and return its checksum.

        A file whose version is no longer `needed` is overwritten, which is much faster than allocating new pages.
        """
        spare = next(iter(self._written - set(map(self.path, needed))), None)
        with atomic_io.atomic_path(self.path(version), durable=durable) as partial:
            checksum = (spare and _overwrite(spare, partial, tensors)) or write_tensors(tensors, partial)
        self._written = (self._written - {spare}) | {self.path(version)}
        return checksum

    def remove_all_but(self, versions: Collection[int]) -> None:
        for path in set(self.folder.glob("*.safetensors")) - set(map(self.path, versions)):
            path.unlink()
            self._written.discard(path)

    @contextlib.contextmanager
    def reading(self, version: int) -> Iterator[None]:
        """Keep a version's file from being overwritten, even if the reader is so slow that it is removed as dead."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # Locks may not work here. A missing file is reported when it is read.
                fcntl.flock(stack.enter_context(self.path(version).open("rb")), fcntl.LOCK_SH)
            yield


def _overwrite(spare: Path, new: Path, tensors: Tensors) -> str | None:
    """Rename `spare` to `new` and write the tensors into it. Return their checksum, or None if it is being read."""
    checksum = Checksum()
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(spare.open("r+b"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return None
        spare.rename(new)
        header_size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_size))
        for name, tensor in tensors.items():
            file.seek(8 + header_size + header[name]["data_offsets"][0])
            file.write(as_bytes(tensor).cpu().numpy().data)
            checksum.add(name, tensor)
    return checksum.value()
