import csv
import json
import tracemalloc
from contextlib import closing

import duckdb
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rollbook import Group, open_buffer
from rollbook.buffer import read
from rollbook.buffer.storages import connect
from rollbook.data import export, import_records, writers
from rollbook.errors import ConfigError
from rollbook.experience import TOKEN_ARRAYS
from tests.analysis import stories
from tests.analysis.stories import HOSTILE, MARKUP, query
from tests.records import group, record

SUFFIXES = ("parquet", "jsonl", "csv")
SAME = (
    "SELECT group_id, task_id, episode_id, turn, split, policy_version, prompt, response, finish_reason, stop_reason, "
    "truncate_status, raw_reward, reward, trainable_tokens, dropped_by, priority, info FROM experiences ORDER BY id"
)
ROW = {"group_id": "a", "tokens": [1, 2], "action_mask": [0, 1], "finish_reason": "stop"}


def contents(url):
    with closing(connect(url, read_only=True)) as storage:
        return [
            (stored.group, list(stored.filtered), stored.dropped_by) for page in read.pages(storage) for stored in page
        ]


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_whole_records_come_back_unchanged(url, rollbook, tmp_path, suffix):
    odd = record(
        **{name: np.arange(5) / 7 if kind is np.float32 else [0, 0, 0, 1, 1] for name, kind in TOKEN_ARRAYS.items()},
        prompt="nul \0 and \ud800\r\n",
        response="'=",
        stop_reason="",
        task_id="007",
        priority=-0.1,
        top_k=3,
        top_p=0.1,
        info={"\0": ["\udfff", 2**70, None, {"é": 1e-300}]},
        inputs={"empty": np.zeros((0, 2), ">f2"), "flag": np.array(True)},
    )
    groups = [stories.agent_group(), stories.doors_group(), group("-flat", (1.0, 1.0))]
    stories.store(url, groups, ["mask_response_truncated", "length_penalty", "drop_equal_rewards"], -1.0)
    stories.store(url, [group("held out")], evaluation=True)
    with open_buffer(url) as buffer:
        buffer.put([Group(id="odd", experiences=[odd, record(logprobs=None, reward=None), record((), ())])])
    file, target = tmp_path / f"all.{suffix}", f"sqlite:///{tmp_path}/new/book.db"
    assert "Wrote 13 row(s)" in rollbook("export", url, file).out
    assert rollbook("import", file, tmp_path / "new").out == "Stored 5 group(s).\n"
    assert contents(target) == contents(url)
    assert "Stored 0 group(s). 5 were there already" in rollbook("import", file, target).out


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_real_run_reads_the_same_in_sql_after_a_round_trip(finished, rollbook, tmp_path, suffix):
    rollbook("export", finished.run_dir, file := tmp_path / f"run.{suffix}")
    rollbook("import", file, f"file://{tmp_path}/book")
    assert query(f"file://{tmp_path}/book", SAME) == finished.query(SAME)
    [(count, tokens)] = duckdb.sql(f"SELECT count(*), count(tokens) FROM '{file}'").fetchall()
    assert count == tokens == len(finished.query(SAME))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(texts=st.lists(st.text(" '=-@\"\r\n\t,;\\\0\ud800\ufeff\u2028é1a", max_size=6), min_size=3, max_size=3))
def test_any_text_survives_every_format(tmp_path_factory, texts):
    folder = tmp_path_factory.mktemp("text")
    original = record(prompt=texts[0], stop_reason=texts[1], info={texts[1]: texts[2]}, response=texts[2])
    with open_buffer(url := f"queue://{folder}") as buffer:
        buffer.put([Group(id="'=a", experiences=[original])])
    for suffix in SUFFIXES:
        export.export(connect(url), folder / f"one.{suffix}", "records", None)
        [entry] = import_records.read_groups(folder / f"one.{suffix}")
        assert entry.group == Group(id="'=a", experiences=[original])


def test_where_selects_records(url, rollbook, tmp_path):
    stories.store(url, [group(n, (0.0, n), response="100%") for n in range(40)])
    rollbook("export", url, tmp_path / "some.jsonl", "--where", "reward > 20 AND response LIKE '1%' -- a comment")
    assert [(row["group_id"], row["reward"]) for row in lines(tmp_path / "some.jsonl")] == [
        (str(n), n) for n in range(21, 40)
    ]


@pytest.fixture
def book(tmp_path):
    url = f"sqlite:///{tmp_path}/book.db"
    agent = [record.replace(inputs={}) for record in stories.agent_group().experiences]
    plain = [record(prompt="1+1", response=text, reward=n) for n, text in enumerate(("=3", "go", "2 go"))]
    tied = group("tied", (1.0, 1.0), prompt="2+2", response="4 go")
    groups = [Group(id="tools", experiences=agent), Group(id="plain", experiences=plain), tied, stories.doors_group()]
    stories.store(url, groups, truncated_reward=5.0)
    stories.store(url, [group("held out", prompt="3+3", response="6")], evaluation=True)
    return url


def test_sft_rows_are_whole_finished_training_episodes(book, rollbook, tmp_path):
    out = rollbook("export", book, tmp_path / "sft.jsonl", "--as", "sft", "--where", "reward >= 1 AND turn = 0").out
    rows = [[tuple(message.values()) for message in row["messages"]] for row in lines(tmp_path / "sft.jsonl")]
    assert rows[0] == [("user", "What is shown?"), ("assistant", "zoom(2)"), ("tool", MARKUP), ("assistant", HOSTILE)]
    assert [row[1][1] for row in rows[1:]] == ["go", "2 go", "4 go", "4 go"]
    assert "1 truncated or failed episodes, 1 episodes with images or other inputs, 1 held-out episodes" in out


def test_a_preference_row_is_a_groups_best_against_its_worst(book, rollbook, tmp_path):
    out = rollbook("export", book, tmp_path / "pairs.jsonl", "--as", "preference").out
    rows = [
        {name: messages[-1]["content"] for name, messages in row.items()} for row in lines(tmp_path / "pairs.jsonl")
    ]
    assert rows == [
        {"prompt": "What is shown?", "chosen": HOSTILE, "rejected": "nothing"},
        {"prompt": "1+1", "chosen": "2 go", "rejected": "=3"},
    ]
    assert "1 groups with no better and worse episode" in out


@pytest.mark.parametrize("layout", ["records", "sft", "preference"])
def test_no_csv_cell_is_a_formula(book, rollbook, tmp_path, layout):
    out = rollbook("export", book, tmp_path / "a.csv", "--as", layout).out
    with (tmp_path / "a.csv").open(newline="") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert "'=3" in cells
    assert not [cell for cell in cells if cell.startswith("=")]
    assert ("gained an apostrophe" in out) == (layout != "records")


@pytest.mark.slow
@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("layout", ["sft", "preference"])
def test_trl_trains_on_the_export(book, rollbook, tmp_path, tiny_model, layout, suffix):
    import datasets
    import trl

    rollbook("export", book, file := tmp_path / f"data.{suffix}", "--as", layout)
    load = {
        "parquet": datasets.Dataset.from_parquet,
        "jsonl": datasets.Dataset.from_json,
        "csv": datasets.Dataset.from_csv,
    }
    data = load[suffix](str(file), cache_dir=tmp_path / "cache")
    config, trainer = (trl.SFTConfig, trl.SFTTrainer) if layout == "sft" else (trl.DPOConfig, trl.DPOTrainer)
    quiet = {"report_to": "none", "save_strategy": "no", "gradient_checkpointing": False}
    arguments = config(tmp_path / "out", max_steps=1, use_cpu=True, bf16=False, **quiet)
    trained = trainer(str(tiny_model), args=arguments, train_dataset=data)
    assert len(trained.train_dataset) == len(data) > 0
    assert trained.train().training_loss > 0


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_memory_does_not_follow_the_size_of_the_run(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(writers, "ROW_GROUP_BYTES", 2**20)
    with open_buffer(url := f"sqlite:///{tmp_path}/book.db") as buffer:
        buffer.put([group(n, (0.0,), response="x" * 50_000) for n in range(600)])
    with closing(connect(url)) as source, closing(connect(f"sqlite:///{tmp_path}/new.db")) as target:
        tracemalloc.start()
        export.export(source, tmp_path / f"big.{suffix}", "records", None)
        assert import_records.store_groups(import_records.read_groups(tmp_path / f"big.{suffix}"), target) == 600
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 600 * 50_000 / 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.xlsx"], "must end in .parquet, .jsonl or .csv"),
        (["a.csv", "--where", "rewrd > 0"], "no such column: rewrd"),
        (["a.parquet", "--where", "reward > 99"], "no record matches"),
        (["a.jsonl", "--as", "sft", "--where", "split = 'eval'"], "skipped 2 held-out episodes"),
        (["taken.jsonl"], "exists already"),
    ],
)
def test_a_failed_export_leaves_no_file(book, rollbook, tmp_path, monkeypatch, arguments, message):
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    (taken := tmp_path / "out/taken.jsonl").write_text("mine")
    assert message in rollbook("export", book, *arguments, expect=2).err
    assert (list(taken.parent.iterdir()), taken.read_text()) == ([taken], "mine")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"messages": []}], "need a tokenizer"),
        ([ROW, ROW | {"finish_reason": None}], "line 2: it has no finish_reason"),
        (
            [ROW, ROW | {"rewrd": 1}],
            "line 2: a record has no column 'rewrd', and values of your own belong in info. Did you mean 'reward'?",
        ),
        ([ROW | {"action_mask": [1]}], "action_mask has 1 entries, but there are 2 tokens"),
        ([ROW | {"reward": float("nan")}], "reward must be a finite number"),
        ([ROW | {"reward": "1,5"}], "reward must be a number, written as 1234.5, not '1,5'"),
        ([ROW, ROW | {"group_id": "b"}, ROW], "line 3: the rows of group a are not consecutive"),
        ([ROW | {"inputs": [{"name": "x", "dtype": "O", "shape": [1], "data": "AAAAAAAAAAA="}]}], "inputs must be"),
        ([ROW | {"inputs": [{"name": "x", "dtype": "u1", "shape": [1], "data": "?"}]}], "inputs must be"),
        ([ROW | {"verdict": {"action_mask": [1, 1]}}], "unmasks tokens"),
        ([ROW | {"verdict": {"tokens": [3, 4]}}], "verdict must be"),
        ([ROW | {"split": "test"}], "split must be train or eval"),
        ([ROW, ROW | {"split": "eval"}], "differ in split"),
        ([], "holds no records"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_stored(rollbook, tmp_path, rows, message):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert message in rollbook("import", tmp_path / "rows.jsonl", tmp_path / "new", expect=2).err
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", b"PAR1", "as Parquet"),
        ("a.csv", b"group_id,tokens\n\xff,1\n", "not UTF-8"),
        ("a.csv", b'group_id,tokens\na,"[1\n', "line 2: unexpected end of data"),
        ("a.csv", b"group_id,tokens\n\na,[1,2]\n", "line 3: it has 3 cells"),
        ("a.csv", b"tokens,tokens\n", "appears twice"),
    ],
)
def test_a_damaged_file_is_named(rollbook, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    assert message in rollbook("import", tmp_path / name, tmp_path / "new", expect=2).err


def test_csv_as_a_spreadsheet_saves_it(rollbook, tmp_path):
    text = "\ufeffGroup_ID; tokens;action_mask;finish_reason;turn;\r\n;;;;;\r\n007;[1,2];[0,1];stop;2.0;\r\n"
    (tmp_path / "a.CSV").write_bytes(text.encode())
    rollbook("import", tmp_path / "a.CSV", tmp_path / "new")
    assert query(tmp_path / "new", "SELECT group_id, turn FROM experiences") == [{"group_id": "007", "turn": 2}]


def test_rewards_that_differ_only_by_rounding_make_no_preference_pair(tmp_path):
    records = [record(prompt="p", response=text, reward=reward) for text, reward in (("a", 0.1 + 0.2), ("b", 0.3))]
    with open_buffer(f"sqlite:///{tmp_path}/book.db") as buffer:
        buffer.put([Group(id="tie", experiences=records)])
        with pytest.raises(ConfigError, match="1 groups with no better and worse episode"):
            export.export(buffer._storage, tmp_path / "pairs.jsonl", "preference", None)
