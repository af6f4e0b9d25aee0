"""CSV and TSV as people and programs write them, and the limit on a row in every format."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollbook.data import delimited, readers
from rollbook.data.delimited import DecimalCommas
from rollbook.errors import ConfigError
from tests.records import read_tasks


def rows(path, text=None):
    if text is not None:
        path.write_bytes(text.encode())
    return [tuple(row.values()) for _, row in readers.read_rows(path)]


@pytest.mark.parametrize(
    "table",
    [
        [('"Hi 1+1?', "2"), ("2+2?", "4"), ('The pipe is 3"', "3")],
        [("1+1?", '"2'), ("2+2?", '4"')],
        [('"Hi," she said.', "1"), ("2+2?", "4")],
        [('"Never closed', "1"), ("2+2?", "4")],
        [('Who said "hi"?', '"Al"'), ('""', " x")],
    ],
)
def test_quotes_in_a_plain_tsv_are_text(tmp_path, table):
    assert rows(tmp_path / "a.tsv", "".join(f"{q}\t{a}\n" for q, a in [("question", "answer"), *table])) == table


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(
    "table",
    [
        [('"Hi 1+1?', "2"), ("2+2?", "4"), ('The pipe is 3"', "3")],
        [("Two\nlines", "1"), (" a\ttab", "2")],
        [("Write f.", "def f():\n\treturn 1")],
        [("Write f.", 'def f():\n\n\treturn ""')],
        [("Sum up:\na\t1\nb\t2", "3")],
    ],
)
def test_a_tsv_with_real_quoting_reads_as_it_was_written(tmp_path, table, quoting):
    with (path := tmp_path / "a.tsv").open("w", newline="") as file:
        csv.writer(file, "excel-tab", quoting=quoting).writerows([("question", "answer"), *table])
    assert rows(path) == table


CELLS = st.text('a ",;', min_size=1, max_size=5).filter(str.strip)


@given(table=st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5))
def test_no_line_of_a_plain_tsv_is_lost_in_silence(tmp_path_factory, table):
    text = "".join(f"{q}\t{a}\n" for q, a in [("question", "answer"), *table])
    try:
        assert len(rows(tmp_path_factory.getbasetemp() / "plain.tsv", text)) == len(table)
    except ConfigError as error:
        assert "either opens a cell of several lines or is part of the text" in str(error)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('q\ta\n"x\t1\ny ""z""\t2\nw"\t3\n', "line 2: the quote here either opens a cell"),
        ('q\ta\n"x\t1\ny"\t2\nz\t3\t4\n', "line 4: it has 3 cells"),
        ('q,a\n"Hi" there,1\n', 'line 2: .* write the quote as ""'),
        ("Sums, 2024\nq,a,b\nx,1,2\n", "line 2: it has 3 cells.* delete any title above the header"),
        ("Title\n\nsep;answer\nx;1;2\n", "line 4: it has 3 cells, but the header, on line 3, has 2"),
    ],
)
def test_what_cannot_be_read_is_named_by_line(tmp_path, text, cause):
    with pytest.raises(ConfigError, match=cause):
        rows(tmp_path / "a.tsv", text)


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\nquestion;answer\na, b;1\n",
        '\ufeff"sep=|"\r\nq|a\r\na, b|1\r\n',
        "Sums, first batch\nquestion;answer\na, b;1\n",
        "Sums;\nby Al;\n;\nq;a\na, b;1\n",
        'Exported,2024-01-01\n\nQuestion,Answer\n"a, b",1\n',
        'Sums, spring 2025\nquestion,answer\n"a, b",1\n',
        'Exported by,Al\nOn,Monday\nquestion,answer\n"a, b",1\n',
        'Sums, first batch, by Al\nquestion,answer\n"a, b",1\n',
        "# Sums\nq\ta\na, b\t1\n",
        "question;answer\ra, b;1\rquestion;answer\r",
    ],
)
def test_titles_separator_lines_and_repeated_headers_are_not_rows(tmp_path, text):
    assert rows(tmp_path / "a.csv", text) == [("a, b", "1")]


@pytest.mark.parametrize("title", ["", "Words, part 1\n"])
def test_the_columns_that_the_config_names_mark_the_header(tmp_path, title):
    (path := tmp_path / "a.csv").write_text(f"{title}en,de\ncat,Katze\n\ntarget,Ziel\n")
    assert [task.answer for task in read_tasks(path, prompt_key="en", answer_key="de")] == ["Katze", "Ziel"]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", 'q,a\n"Add.\n\nInput\n1, 2",3\n', [("Add.\n\nInput\n1, 2", "3")]),
        ("a.csv", "q,a\nx,1\ny,target\n", [("x", "1"), ("y", "target")]),
        ("a.csv", 'text\n"a, b\nc, d\ne, f"\n', [("a, b\nc, d\ne, f",)]),
        ("a.tsv", "prompt\na, b\nc, d\n", [("a, b",), ("c, d",)]),
    ],
)
def test_rows_are_not_taken_for_titles(tmp_path, name, text, expected):
    assert rows(tmp_path / name, text) == expected


def test_decimal_commas_become_points_in_numbers_only():
    numbers = {"0,5": "0.5", "1,500": "1.500", "-1.234,5": "-1234.5", "1\u00a0234,5": "1234.5", "1.500": "1500"}
    numbers |= {"1,6E-19": "1.6E-19", "12,5 %": "12.5 %", "€ 3,50": "€ 3.50", "9,8 m/s2": "9.8 m/s2"}
    others = ["1,2,3", "(1,2)", "1, 2", "1,2 or 3,4", "A,B", "0.500", "3.14", "007", None]
    commas = DecimalCommas.detect(";", numbers)
    assert {text: commas.convert(text) for text in numbers} == numbers
    assert list(map(commas.convert, others)) == others
    assert DecimalCommas.detect(";", ["3.141", "2"]).convert("3.141") == "3.141"


def test_without_semicolons_decimal_commas_need_proof():
    assert DecimalCommas.detect("\t", ["0,5", "1,500", "7"]).convert("1,500") == "1.500"
    assert DecimalCommas.detect("\t", ["1,3", "1,500"]) is None
    assert DecimalCommas.detect(",", ["0,5", "1,2,3"]) is None
    assert DecimalCommas.detect(None, ["0,5"]) is None


def generated(size):
    return [{"prompt": "a", "answer": "b"}, {"prompt": "a" * (size // 2), "answer": "b" * (size // 2)}]


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "tsv", "parquet", "function"])
def test_every_format_has_the_same_limit_on_a_row(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(readers, "MAX_ROW_CHARACTERS", 1000)
    monkeypatch.setattr(delimited, "MAX_ROW_CHARACTERS", 1000)
    monkeypatch.setattr(readers, "JSON_CHUNK_CHARACTERS", 300)

    def read(size):
        table, path = generated(size), tmp_path / f"a.{kind}"
        if kind == "function":
            return rows({"name": f"{__name__}:generated", "size": size})
        if kind == "parquet":
            pq.write_table(pa.Table.from_pylist(table), path)
            return rows(path)
        if kind in ("csv", "tsv"):
            lines = map(("," if kind == "csv" else "\t").join, [table[0], *(row.values() for row in table)])
            return rows(path, "\n".join(lines))
        return rows(path, json.dumps(table) if kind == "json" else "\n".join(map(json.dumps, table)))

    assert len(read(950)) == 2
    for size in (1010, 1100, 5000):
        with pytest.raises(ConfigError, match=r"(line|row) \d: .* longer than 1,000 characters"):
            read(size)
