"""The checksum detects every way in which the right bytes can end up in the wrong place."""

import hashlib
import json
import struct

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from rollbook.policy.checksum import checksum
from rollbook.policy.state_dict import WeightLoadError, read_tensors
from rollbook.sync.file_transport import WeightFiles
from rollbook.trainer.checkpoints import verified_files
from tests.sync.broadcasting import reference, sending


def some_weights():
    torch.manual_seed(0)
    return {
        "key": torch.randn(96, 64).bfloat16(),
        "value": torch.randn(96, 64).bfloat16(),
        "embedding": torch.randn(700, 512),
        "norm": torch.randn(64),
        "odd": torch.randn(5, 3).half(),
        "flags": torch.rand(7) > 0.5,
        "step": torch.tensor(3),
        "empty": torch.zeros(0, 4),
    }


def swapped(tensor, first, second, dim=0):
    order = torch.arange(tensor.shape[dim])
    order[first], order[second] = second, first
    return tensor.index_select(dim, order)


FAULTS = {
    "swapped tensors": lambda w: w | {"key": w["value"], "value": w["key"]},
    "swapped short rows": lambda w: w | {"key": swapped(w["key"], 0, 1)},
    "swapped long rows": lambda w: w | {"embedding": swapped(w["embedding"], 3, 600)},
    "swapped odd rows": lambda w: w | {"odd": swapped(w["odd"], 0, 4)},
    "swapped columns": lambda w: w | {"embedding": swapped(w["embedding"], 0, 2, dim=1)},
    "swapped elements": lambda w: w | {"norm": swapped(w["norm"], 0, 2)},
    "a wrong name": lambda w: {name.replace("norm", "norn"): tensor for name, tensor in w.items()},
    "a wrong shape": lambda w: w | {"key": w["key"].view(64, 96)},
    "a wrong dtype": lambda w: w | {"key": w["key"].view(torch.float16)},
    "a missing tensor": lambda w: {name: tensor for name, tensor in w.items() if name != "empty"},
    "flipped signs": lambda w: w | {"embedding": w["embedding"] * torch.tensor([1, -1]).repeat(256)},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_file_with_a_fault_is_refused(fault, tmp_path):
    store = WeightFiles(tmp_path)
    announced = store.write(1, some_weights(), [], durable=False)
    torch.testing.assert_close(read_tensors(store.path(1), announced), some_weights(), atol=0, rtol=0)
    save_file(FAULTS[fault](some_weights()), tmp_path / "faulty")
    with pytest.raises(WeightLoadError, match="checksum"):
        read_tensors(tmp_path / "faulty", announced)


@given(st.lists(st.integers(0, 1099), min_size=2, max_size=2, unique=True))
def test_any_two_words_that_change_places_are_detected(indices):
    words = torch.arange(1100) * 2**50
    assert checksum({"a": swapped(words, *indices)}) != checksum({"a": words})


def plain_checksum(tensors):
    """The same formula on Python's integers, which no device's arithmetic can influence."""
    sums = []
    for name in sorted(tensors):
        data = tensors[name].flatten().view(torch.uint8).numpy().tobytes()
        rows = list(struct.iter_unpack("<257Q", data[: len(data) // 2056 * 2056]))
        sums += [*map(sum, rows), *map(sum, zip(*rows, strict=True)), *data[2056 * len(rows) :]]
    total = 0
    for position, word in enumerate(sums):
        word = (word + position * 0x9E3779B97F4A7C15) % 2**64
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
        total += word ^ word >> 31
    layout = sorted((name, str(tensor.dtype), list(tensor.shape)) for name, tensor in tensors.items())
    signed = (total + 2**63) % 2**64 - 2**63
    return hashlib.blake2b(json.dumps([layout, signed]).encode(), digest_size=8).hexdigest()


def test_it_is_the_stated_formula_whatever_the_order_and_the_memory_layout():
    weights = some_weights()
    rearranged = dict(reversed(weights.items())) | {
        "key": weights["key"].T.contiguous().T,
        "value": torch.cat([torch.zeros(1).bfloat16(), weights["value"].flatten()])[1:].view(96, 64),
        "norm": weights["norm"].repeat_interleave(2)[::2],
    }
    assert checksum(weights) == checksum(rearranged) == plain_checksum(weights)


def test_a_file_that_is_written_over_has_the_checksum_of_a_new_one(tmp_path):
    store, later = WeightFiles(tmp_path), FAULTS["swapped tensors"](some_weights())
    store.write(1, some_weights(), [], durable=False)
    assert store.write(2, later, [], durable=False) == checksum(later) == checksum(load_file(store.path(2)))
    assert not store.path(1).exists()


def test_a_checkpoint_of_format_1_is_verified_by_the_sum_of_its_words(tmp_path):
    save_file({"a": torch.tensor([2**62, 2**62, 5]), "b": torch.tensor([1, 2], dtype=torch.uint8)}, tmp_path / "w")
    (tmp_path / "w").rename(path := tmp_path / "weights-0.safetensors")
    (tmp_path / "manifest.json").write_text(json.dumps({"format": 1, "weights": [8]}))
    assert verified_files(tmp_path, "weights") == {str(path): 8}
    path.write_bytes(path.read_bytes()[:-1] + b"\7")
    with pytest.raises(WeightLoadError, match="checksum"):
        verified_files(tmp_path, "weights")


def test_a_broadcast_is_verified_against_the_announced_checksum():
    with sending() as sender:
        weights = reference(sender, 1, checksum=sender.offer(1, some_weights().items()))
        torch.testing.assert_close(dict(weights.read()), some_weights(), atol=0, rtol=0)
        sender.offer(1, FAULTS["swapped tensors"](some_weights()).items())
        with pytest.raises(WeightLoadError, match="checksum of version 1"):
            weights.fetch()
        sender._versions[1].buckets[0].data[100] ^= 1
        with pytest.raises(WeightLoadError, match="checksum of version 1"):
            reference(sender, 1).fetch()
