import json
import os

import numpy as np
import pytest
from safetensors.numpy import save_file

from rollbook.coordinator import base_weights
from rollbook.coordinator.base_weights import fingerprint

TENSORS = {name: np.random.default_rng(seed).random((300, 200), np.float32) for seed, name in enumerate("abc")}


def save(folder, tensors, sharded=False):
    folder.mkdir(parents=True, exist_ok=True)
    if not sharded:
        save_file(tensors, folder / "model.safetensors")
        return str(folder)
    for name, tensor in tensors.items():
        save_file({name: tensor}, folder / f"{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return str(folder)


def test_a_fingerprint_follows_the_tensors_and_not_their_files(tmp_path):
    original = fingerprint(save(tmp_path / "original", TENSORS))
    assert original and original == fingerprint(save(tmp_path / "sharded", TENSORS, sharded=True))
    nudged = TENSORS["b"].copy()
    nudged[123, 45] += 1e-6
    swapped = TENSORS | {"a": TENSORS["b"], "b": TENSORS["a"]}
    for name, tensors in {"nudged": TENSORS | {"b": nudged}, "swapped": swapped}.items():
        assert fingerprint(save(tmp_path / name, tensors)) not in (None, original)


def test_a_14b_model_costs_half_a_gibibyte_and_every_tensor_counts(tmp_path, monkeypatch):
    size, count = 64 * 2**20, 443  # 28 GiB in as many tensors as Qwen3-14B has, in a sparse file
    header = json.dumps(
        {
            f"t{n}": {"dtype": "BF16", "shape": [size // 2], "data_offsets": [n * size, (n + 1) * size]}
            for n in range(count)
        }
    ).encode()
    read, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda file, length, offset: read.append(length) or pread(file, length, offset))
    with (tmp_path / "model.safetensors").open("wb", buffering=0) as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + size * count)
        before = fingerprint(str(tmp_path))
        assert 0.9 * 2**29 < sum(read) <= 2**29 == base_weights.READ_BYTES
        os.pwrite(file.fileno(), b"\1", 8 + len(header) + 200 * size - 1)
    assert fingerprint(str(tmp_path)) not in (None, before)


def test_a_hub_name_is_fingerprinted_by_the_revision_that_it_resolves_to(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (repository := tmp_path / "models--me--tiny").joinpath("refs").mkdir(parents=True)
    for revision, tensors in {"a" * 40: TENSORS, "b" * 40: {"a": TENSORS["b"]}}.items():
        folder = save(repository / "snapshots" / revision, tensors, sharded=True)
        (repository / "refs/main").write_text(revision)
        assert fingerprint("me/tiny") == fingerprint(folder) is not None


@pytest.mark.parametrize("content", [b"", b"\xff" * 99, b"\2\0\0\0\0\0\0\0[]"])
def test_unreadable_weights_are_left_for_the_loader_to_report(tmp_path, content):
    (tmp_path / "model.safetensors").write_bytes(content)
    assert fingerprint(str(tmp_path)) is None
