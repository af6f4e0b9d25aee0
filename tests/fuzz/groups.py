"""Random groups of records that use every field, and whose turns share long or short contexts."""

import numpy as np
from hypothesis import strategies as st

from rollbook import Experience
from rollbook.experience import FIELDS
from rollbook.utils.token_arrays import MIN_PREFIX
from tests.fuzz.strategies import finite_floats, json_values, texts

_counts = st.sampled_from([0, 1, 2**31 - 1])
_fields = st.fixed_dictionaries(
    {"finish_reason": st.sampled_from(["stop", "length", "abort", "error"])},
    optional={
        **dict.fromkeys(("prompt", "response", "task_id", "stop_reason"), texts),
        **dict.fromkeys(("reward", "priority"), finite_floats),
        **dict.fromkeys(("policy_version", "top_k"), _counts),
        "temperature": st.floats(0, 2),
        "episode_id": st.sampled_from(["a", "", "\0"]),
        "info": st.dictionaries(texts, json_values(), max_size=2),
    },
)


def _arrays(rng, earlier):
    """Return a record's per-token arrays. Its context begins with some or all of the tokens of an earlier record."""
    context = earlier[rng.integers(len(earlier))].tokens if earlier else np.zeros(0, np.int32)
    kept = rng.choice([len(context), rng.integers(len(context) + 1)])
    added = rng.integers(rng.choice([3, 2**16, 2**31]), size=rng.choice([0, 1, 7, MIN_PREFIX, MIN_PREFIX + 9]))
    tokens = np.concatenate([context[:kept], added])
    first_sampled = len(tokens) - rng.choice([0, 1, 5, len(tokens)])
    mask = (np.arange(len(tokens)) >= first_sampled) & (rng.random(len(tokens)) < rng.choice([0.5, 1]))
    arrays = {"tokens": tokens, "action_mask": mask}
    for name in ("logprobs", "token_versions", "step_rewards"):
        if rng.random() < 0.7:
            is_set = mask | (rng.random(len(tokens)) < rng.choice([0, 0, 0, 0.01]))
            values = rng.integers(3, size=len(tokens)) if name == "token_versions" else rng.normal(size=len(tokens))
            arrays[name] = values * is_set
    return arrays


def _inputs(rng):
    names = rng.permutation(["board", "mask", "é"])[: rng.choice([0, 0, 1, 3])].tolist()
    shapes, dtypes = [(), (0, 2), (3,), (2, 3)], ["?", "u1", ">i2", "<f2", ">f8", "<u8"]
    return {name: rng.integers(2, size=shapes[rng.integers(4)]).astype(rng.choice(dtypes)).T for name in names}


@st.composite
def groups(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    records = []
    for turn, fields in enumerate(draw(st.lists(_fields, min_size=1, max_size=4))):
        records.append(Experience(**_arrays(rng, records), **fields, turn=turn, inputs=_inputs(rng)))
    return records


def contents(records):
    """Return records as plain values. Unlike `==` on records, comparing these tells 1 from 1.0 and from True."""

    def plain(value):
        if isinstance(value, np.ndarray):
            return value.dtype.name, value.shape, value.tolist()
        if isinstance(value, dict):
            return [(key, plain(item)) for key, item in value.items()]
        return list(map(plain, value)) if isinstance(value, list) else (type(value), value)

    return [{name: plain(getattr(record, name)) for name in FIELDS} for record in records]
