"""Fingerprints of the weights that a run starts from. Its log, checkpoints and adapters are valid only on those."""

import hashlib
import json
import os
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from rollbook import plugins
from rollbook.config import Config
from rollbook.coordinator.setting_changes import MODEL_WEIGHTS, TEACHER_WEIGHTS
from rollbook.errors import ConfigError

READ_BYTES = 2**29  # A larger model is only sampled: this many bytes, in blocks spread over every tensor.
BLOCK_BYTES = 2**16
_MAX_HEADER_BYTES = 10**8  # the limit of the safetensors format
# transformers looks for the weights under these names, in this order.
_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


@dataclass(frozen=True, order=True)
class _Tensor:
    description: str  # its name, dtype and shape
    file: Path
    start: int
    size: int


def fingerprints_for(config: Config, role: str) -> dict[str, str]:
    """Return the fingerprints of the models that a role loads, keyed as in the settings that a resume checks."""
    is_language = plugins.split("policy", config.model.policy)[0] == "language"
    is_remote = role == "explorer" and plugins.split("engine", config.explorer.engine)[1].get("url")
    fingerprints = {MODEL_WEIGHTS: fingerprint(config.model.path, from_hub=is_language and not is_remote)}
    if role == "trainer":
        teacher = plugins.split("algorithm", config.trainer.algorithm)[1].get("teacher")
        fingerprints[TEACHER_WEIGHTS] = fingerprint(teacher, is_language) if isinstance(teacher, str) else None
    return {key: value for key, value in fingerprints.items() if value}


def check_checkpoint(config: Config, folder: Path) -> None:
    """Raise ConfigError if a checkpoint was trained from base weights other than those at `model.path`."""
    trained_from = json.loads((folder / "manifest.json").read_bytes()).get("base_weights")
    if trained_from and fingerprints_for(config, "explorer").get(MODEL_WEIGHTS, trained_from) != trained_from:
        raise ConfigError(
            f"{folder} was trained from other weights than those that {config.model.path} now holds. Restore them."
        )


def fingerprint(path: str | None, from_hub: bool = True) -> str | None:
    """Return a digest of the model weights at a local path or a hub name, or None if none can be read.

    It depends only on the tensors, and not on the files' folder, dates or sharding. Read errors are left for the
    model loader to report.
    """
    try:
        tensors = sorted(tensor for file in _weight_files(path, from_hub) for tensor in _tensors_in(file))
        if not tensors:
            return None
        is_small = sum(tensor.size for tensor in tensors) <= READ_BYTES
        blocks = READ_BYTES // BLOCK_BYTES if is_small else max(2, READ_BYTES // BLOCK_BYTES // len(tensors))
        with ThreadPoolExecutor(8) as threads:  # On a network file system, each read waits.
            checksums = list(threads.map(lambda tensor: _checksum(tensor, blocks), tensors))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
    described = json.dumps([[tensor.description for tensor in tensors], checksums])
    return f"{len(tensors)} tensors with digest {hashlib.sha256(described.encode()).hexdigest()[:12]}"


def _weight_files(path: str | None, from_hub: bool) -> list[Path]:
    if path is None or os.path.isfile(path):
        return [Path(path)] if path else []

    def locate(name: str) -> str | None:
        if os.path.isdir(path) or os.path.isabs(path) or not from_hub:
            local = os.path.join(path, name)
            return local if os.path.isfile(local) else None
        from transformers.utils import cached_file, logging  # This finds or downloads what `from_pretrained` will load.

        logging.disable_progress_bar()
        cached: str | None = cached_file(path, name, _raise_exceptions_for_missing_entries=False)
        return cached

    for name in _FILES:
        if file := locate(name):
            if not name.endswith(".json"):
                return [Path(file)]
            shards = set(json.loads(Path(file).read_bytes())["weight_map"].values())
            with ThreadPoolExecutor(8) as threads:
                return [Path(shard or "") for shard in threads.map(locate, shards)]
    return []


def _tensors_in(file: Path) -> Iterator[_Tensor]:
    """Yield the tensors of a safetensors file. A file in any other format counts as one tensor."""
    if file.suffix != ".safetensors":
        yield _Tensor(file.name, file, 0, file.stat().st_size)
        return
    with file.open("rb") as stream:
        length = min(int.from_bytes(stream.read(8), "little"), _MAX_HEADER_BYTES)
        header = json.loads(stream.read(length))
    for name, entry in header.items():
        if name != "__metadata__":
            start, end = entry["data_offsets"]
            yield _Tensor(f"{name} {entry['dtype']} {entry['shape']}", file, 8 + length + start, end - start)


def _checksum(tensor: _Tensor, blocks: int) -> int:
    """Return the CRC of up to `blocks` blocks of a tensor, spread evenly from its first byte to its last."""
    if tensor.size <= blocks * BLOCK_BYTES:
        offsets = list(range(0, tensor.size, BLOCK_BYTES))
    else:
        offsets = [(tensor.size - BLOCK_BYTES) * block // (blocks - 1) for block in range(blocks)]
    checksum = 0
    with tensor.file.open("rb", buffering=0) as stream:
        for offset in offsets:
            block = os.pread(stream.fileno(), min(BLOCK_BYTES, tensor.size - offset), tensor.start + offset)
            checksum = zlib.crc32(block, checksum)
    return checksum
