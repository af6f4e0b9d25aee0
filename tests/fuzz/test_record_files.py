"""`rollbook export` and `rollbook import`: a file gives back its records, or is refused with its name and the cause."""

import json
import tempfile
import uuid
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollbook import Group
from rollbook.buffer import read, write
from rollbook.buffer.conversation import conversation_of, layout_of
from rollbook.buffer.filter_result import FilterResult
from rollbook.buffer.storages import connect
from rollbook.data import export, import_records
from rollbook.errors import ConfigError
from tests.fuzz.groups import contents, groups
from tests.fuzz.strategies import ODD_CHARACTERS, damaged, edited, examples, mutated_json
from tests.records import record

SUFFIXES = ("parquet", "jsonl", "csv")


@contextmanager
def book_with(inserts):
    """Yield a storage that holds these groups, and an empty folder."""
    with closing(connect(f"queue://{uuid.uuid4().hex}")) as storage, tempfile.TemporaryDirectory() as folder:
        import_records.store_groups(iter(inserts), storage)
        yield storage, Path(folder)


def imported(content, suffix):
    """Return the groups in a file with this content, or None if it is refused."""
    with tempfile.NamedTemporaryFile(suffix=f".{suffix}") as file:
        (path := Path(file.name)).write_bytes(content)
        try:
            return list(import_records.read_groups(path))
        except ConfigError as error:
            assert file.name in str(error)
            return None


@examples(0.1)
@given(groups())
def test_every_field_survives_every_format(records):
    with book_with([write.GroupInsert(Group(id="g", experiences=records))]) as (storage, folder):
        for suffix in SUFFIXES:
            export.export(storage, folder / f"all.{suffix}", "records", None)
            [insert] = import_records.read_groups(folder / f"all.{suffix}")
            assert contents(insert.group.experiences) == contents(records)


def two_turns():
    """Return a group that uses every column: an episode of two turns with their roles, and a dropped record."""
    question, result = {"role": "user", "content": "1+1"}, {"role": "tool", "content": "2"}
    tools = [{"type": "function", "function": {"name": "add"}}]
    first = record(prompt="1+1", response="add", episode_id="e", info={"num_turns": 4})
    first = first.replace(message_layout=layout_of([question], tools, "1+1", None))
    parent = conversation_of(first, None)
    second = record(prompt="2", response="It is 2.\0", episode_id="e", turn=1, token_versions=[0, 0, 0, 1, 1])
    second = second.replace(message_layout=layout_of([*parent.messages, result], tools, "2", parent))
    rival = record(prompt="1+1", response="3", reward=0.0, info={"num_turns": 2})
    generated = [first, second, rival, record(inputs={"board": np.eye(2, dtype=np.uint8)})]
    filtered = [first.replace(reward=0.5, action_mask=[0, 0, 0, 0, 1]), *generated[1:]]
    result = FilterResult(filtered, [None, None, None, "short"], None, 0.0, {}, "signature")
    return write.GroupInsert(Group(id="g", experiences=generated), result, source="train")


@pytest.fixture(scope="module")
def exported():
    with book_with([two_turns()]) as (storage, folder):
        for suffix in SUFFIXES:
            export.export(storage, folder / f"all.{suffix}", "records", None)
        yield {suffix: folder / f"all.{suffix}" for suffix in SUFFIXES}


def assert_refused_or_usable(content, suffix):
    """Whatever is accepted must be stored as it was read, and be fit for every kind of export."""
    if not (inserts := imported(content, suffix)):
        return
    with book_with(inserts) as (storage, folder):
        stored = [contents(group.generated) for page in read.pages(storage) for group in page]
        assert stored == [contents(insert.group.experiences) for insert in inserts]
        export.export(storage, folder / "again.parquet", "records", None)
        for layout, suffix in (("sft", "jsonl"), ("sft", "parquet"), ("preference", "jsonl")):
            with suppress(ConfigError):  # There may be nothing to export.
                export.export(storage, folder / f"{layout}.{suffix}", layout, None)


@examples(0.4)
@given(st.data())
def test_a_row_with_other_values_is_refused_or_usable(exported, data):
    lines = exported["jsonl"].read_text().splitlines()
    number = data.draw(st.integers(0, len(lines) - 1))
    row = json.loads(lines[number])
    if row["message_layout"] and data.draw(st.booleans()):
        layout = data.draw(mutated_json(json.loads(row["message_layout"])))
        lines[number] = json.dumps(row | {"message_layout": layout})
    else:
        lines[number] = data.draw(mutated_json(row))
    assert_refused_or_usable("\n".join(lines).encode(), "jsonl")


def test_a_record_whose_info_has_a_turn_count_of_its_own_can_be_exported(exported):
    assert_refused_or_usable(exported["jsonl"].read_bytes().replace(b'"num_turns":2', b'"num_turns":null'), "jsonl")


@examples(0.4)
@given(st.sampled_from(SUFFIXES), st.data())
def test_an_edited_file_is_refused_or_usable(exported, suffix, data):
    insertions = [text.encode(errors="surrogatepass") for text in (*ODD_CHARACTERS, *",;[]{}-e9")]
    content = exported[suffix].read_bytes()
    assert_refused_or_usable(data.draw(edited(content, insertions) | damaged(content)), suffix)


def test_a_parquet_file_with_a_changed_value_is_refused(exported):
    content, row_group = exported["parquet"].read_bytes(), pq.read_metadata(exported["parquet"]).row_group(0)
    columns = [row_group.column(index) for index in range(row_group.num_columns)]
    for column in columns:
        if column.path_in_schema.partition(".")[0] in ("tokens", "logprobs", "reward", "response"):
            last = column.data_page_offset - 1  # The column's dictionary of distinct values ends here.
            assert imported(content[:last] + bytes([content[last] ^ 1]) + content[last + 1 :], "parquet") is None
