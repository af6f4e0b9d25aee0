"""The turns of an episode repeat their context. Neither the size limit nor memory may count it more than once."""

import asyncio
import dataclasses
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollbook import Experience, Group, RollbookError
from rollbook.buffer import serialization, write
from rollbook.buffer.filter_result import apply_filter_result
from rollbook.buffer.storages import file
from rollbook.experience import TOKEN_ARRAYS
from rollbook.operators.pipeline import Pipeline
from rollbook.utils import token_arrays


def episode(name, turns, turn_tokens=600, strips_thinking=False):
    """With `strips_thinking`, a turn's context lacks the previous response as it was sampled, as with Qwen3."""
    history = np.random.default_rng(name).integers(1, 50_000, size=turns * turn_tokens, dtype=np.int32)
    for turn in range(turns):
        tokens = history[: (turn + 1) * turn_tokens].copy()
        mask = np.arange(len(tokens)) >= len(tokens) - 100
        tokens[mask] += strips_thinking
        yield Experience(
            tokens=tokens,
            action_mask=mask,
            logprobs=-0.5 * mask,
            token_versions=3 * mask,
            step_rewards=np.arange(len(tokens)) == len(tokens) - 1,
            finish_reason="stop",
            reward=float(name),
            episode_id=str(name),
            turn=turn,
        )


@pytest.mark.parametrize("strips_thinking", [False, True])
def test_memory_is_linear_from_construction_to_the_trainers_batch(strips_thinking):
    def shorten_masks(records):
        return [record.replace(action_mask=record.action_mask & np.roll(record.action_mask, 50)) for record in records]

    def peak(turns):
        tracemalloc.start()
        try:
            group = Group(id="a", experiences=[r for n in range(2) for r in episode(n, turns, 600, strips_thinking)])
            result = asyncio.run(Pipeline([], None, needs_reward=True, timeout=60).apply(group))
            result = dataclasses.replace(result, records=shorten_masks(result.records))
            loaded = serialization.unpack(serialization.pack(group.experiences), [("", "")] * len(group.experiences))
            batch = list(apply_filter_result(result.pack(group.experiences), loaded).values())
            assert pickle.loads(pickle.dumps(batch)) == result.records
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(80) < 5 * peak(20)  # Plain arrays would take 16 times as much.


def test_a_group_is_limited_by_its_stored_size(buffer, monkeypatch):
    records = [*episode(0, 20), *episode(1, 20, strips_thinking=True)]
    size = serialization.packed_array_bytes(records)
    assert 0 < len(serialization.pack(records)) - size < 2048  # The rest is the header.
    monkeypatch.setattr(write, "MAX_GROUP_BYTES", size + 1000)
    monkeypatch.setattr(file, "ROW_GROUP_TOKENS", 40_000)
    groups = [Group(id="short", experiences=records[:2]), Group(id="long", experiences=records)]
    buffer.put(groups)
    assert buffer.lease(2).groups == groups
    with pytest.raises(RollbookError, match="the limit is"):
        write.check_size("longer", [*records, *episode(2, 1)])


def test_a_group_whose_positions_would_overflow_is_refused():
    [record] = episode(0, 1, 30_000)
    with pytest.raises(RollbookError, match="2,400,000,000 tokens with their contexts"):
        write.check_size("many", [record] * 80_000)


def test_a_long_record_reads_like_a_short_one():
    *_, earlier, record = episode(0, 3)
    for name, dtype in TOKEN_ARRAYS.items():
        array = getattr(record, name)
        assert (type(array), array.dtype, array.shape, array.flags.writeable) == (np.ndarray, dtype, (1800,), False)
        assert getattr(record, name) is array
    assert dataclasses.replace(record, turn=2) == Experience(**dataclasses.asdict(record)) == record != earlier
    with pytest.raises(dataclasses.FrozenInstanceError):
        record.tokens = earlier.tokens
    with pytest.raises(ValueError, match="action_mask has 1800 entries, but there are 1200 tokens"):
        record.replace(tokens=earlier.tokens)


def test_the_last_of_thousands_of_turns_can_be_pickled_alone():
    *_, record = episode(0, 3000, turn_tokens=1)
    assert pickle.loads(pickle.dumps(record)) == record


@st.composite
def arrays_of_records(draw):
    """Each record continues any part of an earlier one, and its other arrays start with any number of zeros."""
    drawn = [{"tokens": []}]
    for _ in range(draw(st.integers(1, 6))):
        earlier = draw(st.sampled_from(drawn))["tokens"]
        tokens = earlier[: draw(st.integers(0, 30))] + draw(st.lists(st.sampled_from([0, 1, 70_000]), max_size=9))

        def after_zeros(values, length=len(tokens)):  # noqa: B008
            count = draw(st.integers(0, min(length, 4)))
            return [0] * (length - count) + draw(st.lists(st.sampled_from(values), min_size=count, max_size=count))

        mask = after_zeros([1, 1, 0])
        drawn.append(
            {
                "tokens": tokens,
                "action_mask": mask,
                "logprobs": draw(st.sampled_from([None, [-0.5 * bit for bit in mask]])),
                "token_versions": draw(st.sampled_from([None, None, mask, after_zeros([0, 2])])),
                "step_rewards": draw(st.sampled_from([None, after_zeros([0, 0.25])])),
            }
        )
    return drawn[1:]


@given(arrays_of_records(), st.lists(st.sampled_from([None, "a", "b"]), min_size=6, max_size=6))
def test_compact_records_keep_their_values_and_pack_to_the_same_bytes_as_plain_ones(arrays, episode_ids):
    def build():
        pairs = zip(arrays, episode_ids, strict=False)
        return [Experience(**fields, episode_id=id_, finish_reason="stop") for fields, id_ in pairs]

    plain_blob = serialization.pack(build())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(token_arrays, "MIN_PREFIX", 2)
        patch.setattr(serialization, "MIN_PREFIX", 2)
        records = build()
        assert serialization.pack(records) == plain_blob
        loaded = serialization.unpack(plain_blob, [("", "")] * len(records))
        assert serialization.pack(loaded) == plain_blob
    for record, fields in zip(records + loaded, arrays * 2, strict=True):
        for name, values in fields.items():
            assert getattr(record, name) is None if values is None else getattr(record, name).tolist() == values
