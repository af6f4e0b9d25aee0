"""A stored group comes back exactly, or is reported as corrupt. Damage never turns it into other data."""

import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rollbook import Group
from rollbook.buffer import read, schema, write
from rollbook.buffer.filter_result import FilterResult
from rollbook.buffer.serialization import CorruptPayload, decode_frame, pack, unpack
from rollbook.buffer.storages import connect
from rollbook.utils.text import sanitize_text
from tests.fuzz.groups import contents, groups
from tests.fuzz.strategies import damaged, examples
from tests.records import record


def round_trip(records):
    texts = [(sanitize_text(stored.prompt), sanitize_text(stored.response)) for stored in records]
    return unpack(pack(records), texts)


@pytest.fixture(scope="module", params=["sqlite:///", "file://"])
def book(request, tmp_path_factory):
    with closing(connect(f"{request.param}{tmp_path_factory.mktemp('book')}/book")) as storage:
        yield storage


@given(groups())
def test_a_payload_gives_back_every_field_however_often_it_is_packed(records):
    unpacked = round_trip(records)
    assert contents(unpacked) == contents(records)
    assert contents(round_trip(unpacked[::-1])) == contents(records[::-1])


@examples(0.2)
@given(groups())
def test_a_storage_gives_back_every_field(book, records):
    group = Group(id=str(book.read(read.last_group_pk)), experiences=records)
    group_pks = book.write(write.put, [write.GroupInsert(group)], durable=False)
    [loaded] = book.read(read.load_groups, group_pks).groups
    assert contents(loaded.experiences) == contents(records)


@pytest.mark.parametrize("number", [10**4300, -(16**4000)], ids=["positive", "negative"])
def test_a_record_refuses_an_integer_that_json_cannot_write(number):
    with pytest.raises(ValueError, match=r"info\.count holds an integer"):
        record(info={"count": number})
    assert round_trip([record(info={"count": 10**4300 - 1})])[0].info == {"count": 10**4300 - 1}


@given(st.binary(max_size=16))
@example(b"\xff" * 8)  # Erased flash memory reads like this, and 0xffffffff is the checksum of itself.
def test_bytes_that_were_never_a_frame_are_corrupt(blob):
    with pytest.raises(CorruptPayload):
        decode_frame(blob)


@pytest.fixture(scope="module", params=["sqlite:///", "file://"])
def filtered_book(request):
    """A storage and its folder. Its one group has an image, and a record that an operator has changed."""
    image = {"image/0": np.arange(48, dtype=np.uint8).reshape(4, 4, 3)}
    generated = [record(inputs=image, info={"text": "long " * 500}), record(response="\0")]
    filtered = [generated[0].replace(reward=0.5), generated[1]]
    result = FilterResult(filtered, [None, "short"], None, 0.0, {}, "signature")
    with tempfile.TemporaryDirectory() as folder, closing(connect(f"{request.param}{folder}/book")) as storage:
        storage.write(write.put, [write.GroupInsert(Group(id="g", experiences=generated), result)])
        yield storage, Path(folder)


def assert_corrupt(storage):
    batch, [stored] = storage.read(read.load_groups, [1]), storage.read(read.read_stored, [1])
    assert not batch.groups and "group g is corrupt" in batch.corrupt[1]
    assert stored.group is None and "group g is corrupt" in stored.corruption


def assert_corrupt_with(storage, column, damage):
    def store(value):
        storage.write(lambda db: db.execute(column.table.update().values({column: value})).rowcount, durable=False)

    original = storage.read(lambda db: db.execute(column.table.select().with_only_columns(column)).scalar_one())
    store(damage(original))
    try:
        assert_corrupt(storage)
    finally:
        store(original)
    assert storage.read(read.load_groups, [1]).groups[0].experiences[0].reward == 0.5


BLOB_COLUMNS = [schema.payloads.c.data, schema.payloads.c.verdict, schema.media.c.data]


@examples(0.5)
@given(st.sampled_from(BLOB_COLUMNS), st.data())
def test_a_group_with_any_damaged_blob_is_corrupt(filtered_book, column, data):
    assert_corrupt_with(filtered_book[0], column, lambda blob: data.draw(damaged(blob)))


@pytest.mark.parametrize("column", BLOB_COLUMNS, ids=str)
def test_a_group_with_an_emptied_blob_is_corrupt(filtered_book, column):
    assert_corrupt_with(filtered_book[0], column, lambda _: b"")


@pytest.mark.parametrize("filtered_book", ["file://"], indirect=True)
@examples(0.2)
@given(st.data())
def test_a_group_in_a_damaged_segment_is_corrupt(filtered_book, data):
    folder = filtered_book[1]
    [segment] = folder.glob("book/segments/*.parquet")
    original = segment.read_bytes()
    segment.write_bytes(data.draw(damaged(original)))
    try:
        with closing(connect(f"file://{folder}/book", read_only=True)) as reader:
            assert_corrupt(reader)
    finally:
        segment.write_bytes(original)
