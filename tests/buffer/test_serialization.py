import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollbook import Experience
from rollbook.buffer.serialization import CorruptPayload, pack, unpack
from tests.records import record


@st.composite
def records(draw):
    length = draw(st.integers(0, 20))

    def array(elements):
        return st.lists(elements, min_size=length, max_size=length)

    return Experience(
        tokens=draw(array(st.sampled_from([0, 0, 0, 1, 2**16 - 1, draw(st.sampled_from([2, 2**16, 2**31 - 1]))]))),
        action_mask=draw(array(st.booleans())),
        logprobs=draw(st.none() | array(st.sampled_from([0.0, -1e-30, -7.25]))),
        token_versions=draw(st.none() | array(st.integers(0, 2))),
        step_rewards=draw(st.none() | array(st.sampled_from([0.0, 0.0, 0.5]))),
        finish_reason=draw(st.sampled_from(["stop", "length", "abort", "error"])),
        episode_id=draw(st.sampled_from([None, "a", "b"])),
        reward=draw(st.none() | st.floats(allow_nan=False, allow_infinity=False)),
    )


@given(st.lists(records(), min_size=1, max_size=6))
def test_unpack_undoes_pack(originals):
    assert unpack(pack(originals), [("", "")] * len(originals)) == originals


def test_any_changed_byte_is_noticed():
    blob = pack([record()])
    for position in range(len(blob)):
        with pytest.raises(CorruptPayload):
            unpack(blob[:position] + bytes([blob[position] ^ 1]) + blob[position + 1 :], [("", "")])


def test_the_turns_of_an_episode_store_their_history_and_their_image_once():
    tokens, image = np.random.default_rng(0).integers(50_000, size=15_000), np.ones((100, 100), np.uint8)
    turns = [
        record(tokens[: end - 100], tokens[end - 100 : end], episode_id="e", inputs={"image": image})
        for end in range(500, 15_001, 500)
    ]
    needed = 4 * len(tokens) + 4 * 100 * len(turns) + image.nbytes
    assert len(pack(turns)) < 1.1 * needed
