import dataclasses
import math

import numpy as np
import pytest

from rollbook import Experience, Group
from rollbook.experience import episode_positions
from tests.records import record


def test_no_record_exists_without_a_finish_reason():
    with pytest.raises(TypeError, match="finish_reason"):
        Experience(tokens=[1, 2], action_mask=[0, 1])


def test_length_is_always_marked():
    truncated = record(finish_reason="length")
    assert truncated.truncate_status == truncated.replace(truncate_status=None).truncate_status == "response_truncated"
    assert record().replace(finish_reason="length").truncate_status == "response_truncated"
    assert record(finish_reason="length", truncate_status="prompt_truncated").truncate_status == "prompt_truncated"


@pytest.mark.parametrize(
    "change",
    [
        {"finish_reason": None},
        {"finish_reason": "done"},
        {"truncate_status": "cut"},
        {"reward": math.nan},
        {"reward": math.inf},
        {"reward": "1"},
        {"reward": 10**400},
        {"tokens": [1, 2, 3, 4, 2**31]},
        {"tokens": [1, 2, 3, 4, -1]},
        {"tokens": [1, 2, 3, 4, 5.5]},
        {"tokens": [[1, 2, 3, 4, 5]]},
        {"action_mask": [0, 1]},
        {"action_mask": [0, 0, 0, 1, 2]},
        {"logprobs": [0, 0, 0, 0, -math.inf]},
        {"policy_version": -1},
        {"temperature": -1},
        {"prompt": b"bytes"},
        {"info": {"score": math.nan}},
        {"info": {"thing": object()}},
        {"inputs": {"image": object()}},
    ],
    ids=lambda change: str(change)[:40],
)
def test_a_bad_field_is_refused_by_name(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        record(**change)
    with pytest.raises(ValueError, match=next(iter(change))):
        record().replace(**change)


def test_info_that_contains_itself_is_refused():
    info = {}
    info["self"] = info
    with pytest.raises(ValueError, match="nested"):
        record(info=info)


def test_a_record_is_frozen_and_does_not_follow_its_sources():
    tokens, image, info = np.arange(5, dtype=np.int32), np.zeros(3), {"seen": [np.float32(1)]}
    experience = record(tokens=tokens, inputs={"image": image}, info=info)
    tokens[0], image[0] = 9, 9
    info["seen"].append(2)
    experience.replace().info["seen"].append(3)
    assert (experience.tokens[0], experience.inputs["image"][0], experience.info) == (0, 0, {"seen": [1.0]})
    with pytest.raises(dataclasses.FrozenInstanceError):
        experience.reward = 0
    with pytest.raises(ValueError, match="read-only"):
        experience.action_mask[0] = True


def test_records_are_equal_when_every_field_is():
    assert record() == record()
    assert record() != record(response_tokens=(8, 1))
    assert record(reward=None) != record(reward=0)
    assert record(logprobs=None) != record()


def test_a_record_is_an_episode_of_its_own_by_default():
    records = [record(episode_id="a", turn=1), record(), record(episode_id="a"), record()]
    assert episode_positions(records) == [[2, 0], [1], [3]]


@pytest.mark.parametrize("fields", [{"id": ""}, {"id": "a\0"}, {"id": 3}, {"experiences": []}, {"priority": math.nan}])
def test_a_bad_group_is_refused(fields):
    with pytest.raises(ValueError, match="must"):
        Group(**{"id": "a", "experiences": [record()]} | fields)
