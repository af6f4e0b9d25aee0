"""The viewer's server, over HTTP."""

import io
import json
from contextlib import closing
from urllib.parse import urlsplit

import psutil
import pytest

from rollbook import Group, RollbookError
from rollbook.analysis.result_files import write_json
from rollbook.analysis.viewer import curves, group_list, group_summaries, tasks
from rollbook.analysis.viewer.group_detail import TokenDecoder, split_thinking
from rollbook.analysis.views import VIEWS
from rollbook.buffer.storages import connect
from rollbook.buffer.storages.sandboxed_sql import sandboxed_cursor, sandboxed_queries
from rollbook.coordinator import run_state, task_history
from tests.analysis import stories
from tests.analysis.viewing import viewer
from tests.conftest import POSTGRESQL
from tests.records import group, record

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT {} FROM n"


@pytest.fixture(scope="module")
def served(finished):
    with viewer(finished.run_dir) as running:
        yield running


@pytest.fixture
def reader(buffer, url):
    with closing(connect(url, read_only=True)) as storage:
        yield storage


def select(storage, sql, max_rows=5, seconds=5):
    with sandboxed_queries(storage, seconds, 20) as run:
        return run(sql, max_rows)


def test_it_listens_on_loopback_only_and_checks_the_host(served):
    listening = [
        socket.laddr.ip for socket in psutil.Process(served.pid).net_connections() if socket.status == "LISTEN"
    ]
    assert listening == ["127.0.0.1"]
    for path in ("/", "/api/overview"):
        assert served.request(path, headers={"Host": "localhost:9000"})[0] == 200
        assert served.request(path, headers={"Host": "elsewhere.example"})[0] == 400
    assert served.request("/api/overview", headers={"Sec-Fetch-Site": "cross-site"})[0] == 403
    assert served.request("/../server.py")[0] == 404


def test_a_taken_port_and_a_wrong_run_are_explained(served, finished, rollbook):
    assert "Try --port 0" in rollbook("view", finished.run_dir, "--port", urlsplit(served.address).port, expect=2).err
    assert "holds no run" in rollbook("view", finished.folder / "nowhere", expect=2).err


def test_tokens_decode_to_the_response_and_carry_their_logprobs_and_masks(served, finished):
    truncated = finished.query(
        "SELECT group_id FROM experiences WHERE status = 'trained' AND truncate_status IS NOT NULL"
    )
    turns = [episode["turns"][0] for episode in served.ask("group", id=truncated[0]["group_id"])["episodes"]]
    for turn in turns:
        ended = not turn["truncate_status"]
        assert "".join(turn["pieces"][: -1 if ended else None]) == turn["response"]
        assert turn["context"] == f"<s><|user|>{turn['prompt']}<|end|><|assistant|>"
        assert turn["roles"] == [2 if ended else 1] * turn["sampled"]
        assert len(turn["logprobs"]) == turn["sampled"]
        assert max(turn["logprobs"]) < 0


def test_a_character_of_several_tokens_is_decoded_once(tmp_path):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    tokenizer = Tokenizer(models.BPE({byte: n for n, byte in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    ids = tokenizer.encode("q:a€b").ids
    decoder = TokenDecoder(str(tmp_path / "nowhere"), str(tmp_path))
    assert decoder.decode(record(ids[:2], ids[2:]), 0, 2) == ("q:", ["a", "", "", "€", "b"])
    assert decoder.decode(stories.doors_group().experiences[0], 0, 0) is None


def test_the_sql_box_limits_rows_and_reports_mistakes(served):
    endless = served.sql(ENDLESS.format("i, 1e999"))
    assert (len(endless["rows"]), endless["more"], endless["rows"][0]) == (500, True, [1, "Infinity"])
    assert "no such column" in served.sql("SELECT nothing_here")["error"]
    assert "no group 'x'" in served.ask("group", id="x")["error"]


def test_a_query_gives_plain_values_and_is_stopped_in_time(reader):
    assert select(reader, "SELECT 1 AS a, 2.5 AS a, NULL AS b, '{100%' AS c, '012345678901234567890' AS d;") == (
        ["a", "a", "b", "c", "d"],
        [[1, 2.5, None, "{100%", "01234567890123456789…"]],
    )
    assert select(reader, ENDLESS.format("i"), max_rows=2)[1] == [[1], [2]]
    with pytest.raises(RollbookError, match=r"stopped after 0\.2 s"):
        select(reader, ENDLESS.format("count(*)"), seconds=0.2)


def test_a_query_can_neither_write_nor_reach_a_file(buffer, reader, storage, tmp_path):
    buffer.put([group("a")])
    read_file = "pg_read_file('PG_VERSION')"  # of the test's own server, whose user is a superuser
    later = f"query_to_xml($$SELECT {read_file}$$, true, true, '')"
    attempts = {
        "postgresql": [
            f"SELECT {read_file}",
            "SELECT pg_ls_dir('.')",
            "SELECT lo_import('PG_VERSION')",
            f"SELECT set_config('role', 'none', true), {later}",
            f"SELECT set_config('session_authorization', 'rollbook', true), {later}",
            "WITH gone AS (DELETE FROM records RETURNING 1) SELECT * FROM gone",
        ]
    }.get(
        storage,
        [f"ATTACH '{tmp_path}/other.db' AS other", f"VACUUM INTO '{tmp_path}/other.db'", "PRAGMA database_list"],
    )
    for sql in (*attempts, "DELETE FROM records", "SELECT 1; DELETE FROM records", "SELECT '\0'", "SELECT '\ud800'"):
        with pytest.raises(RollbookError):
            select(reader, sql)
    assert select(reader, "SELECT count(*) FROM experiences")[1] == [[2]]
    assert not (tmp_path / "other.db").exists()


@pytest.mark.slow
def test_the_sql_box_serves_an_ordinary_postgresql_user(postgres):
    postgres.execute("CREATE ROLE ordinary LOGIN")
    postgres.execute("CREATE DATABASE ordinary OWNER ordinary")
    stories.store(url := postgres.url("ordinary").replace("rollbook@", "ordinary@"), [group("a", info={"k": [1]})])
    with closing(connect(url, read_only=True)) as storage:
        assert select(storage, "SELECT info FROM experiences", max_rows=1)[1] == [['{"k": [1]}']]
        with pytest.raises(RollbookError, match="permission denied"):
            select(storage, "SELECT pg_read_file('PG_VERSION')")


def listed(find):
    group_pks, before = find(0)
    while before:
        more, before = find(before)
        group_pks += more
    return group_pks


def test_a_search_in_parts_finds_each_group_once_newest_first(buffer, reader, monkeypatch):
    monkeypatch.setattr(group_list, "SEARCH_SECONDS", 0)
    texts = ("It's 100%", "it's 1000", "", "\\")
    buffer.put([group(n, (0.0, n), response=texts[n % 4], task_id=f"t'{n % 3}") for n in range(1, 301)])

    def search(kind="", text="", where=""):
        fields = {"kind": kind, "text": text, "where": where}
        return listed(lambda before: group_list.search(reader, group_list.Search(before=before, **fields)))

    assert search() == list(range(300, 0, -1))
    assert search("ready", "it's 100%") == list(range(300, 0, -4))
    assert search(text="\\", where="reward < 8 AND reward > 0 OR 1 = 0 -- low") == [7, 3]
    assert search("truncated") == []
    assert listed(lambda before: group_list.search_task(reader, "t'1", before)) == list(range(298, 0, -3))


def test_a_task_is_followed_across_versions(buffer, reader):
    def task_group(name, task, version):
        return Group(id=name, experiences=[record(task_id=task, policy_version=version, response=name)])

    buffer.put([task_group(f"train:{row}:{epoch}", f"train:{row}", epoch) for epoch in range(45) for row in (1, 10)])
    groups = reader.read(
        tasks.groups_with_episodes,
        listed(lambda before: group_list.search_task(reader, "train:1", before)),
        "train:1",
    )
    assert [(summary["policy_version"], summary["shown"][0]["answer"]) for summary in groups] == [
        (epoch, f"train:1:{epoch}") for epoch in range(44, -1, -1)
    ]


@pytest.mark.parametrize("storage", ["sqlite", POSTGRESQL])
def test_a_long_curve_is_thinned_and_keeps_its_spike(url, reader):
    def measure(db):
        for step in range(1, 1001):
            run_state.put_metrics(db, step, {"mine": 9.0 if step == 501 else 1.0})

    stories.write(url, measure)
    stories.train(url, 1000, stories.store(url, [group("a")]))
    assert reader.read(curves.read_curves, []) == {"curves": {}, "stride": 4, "timeline": [], "metrics": ["mine"]}
    points = reader.read(curves.read_curves, ["mine"])["curves"]["mine"]
    assert len(points) <= curves.CURVE_POINTS
    assert [point for point in points if point[3] > 1] == [(503, 3.0, 1.0, 9.0, 4)]


def found_ids(reader, **fields):
    group_pks = listed(lambda before: group_list.search(reader, group_list.Search(before=before, **fields)))
    return [summary["id"] for summary in reader.read(group_summaries.summaries, group_pks)]


@pytest.mark.parametrize("storage", ["sqlite", POSTGRESQL])
def test_groups_are_filtered_and_sorted_by_their_episodes(url, reader):
    truncated = record(finish_reason="length", reward=None)
    partly = Group(id="partly", experiences=[record(response="ΟΔΟΣ [a*b]"), truncated])
    groups = [
        stories.uneven_group(),
        group("wide", (0.0, 0.0, 0.0, 1.0)),
        partly,
        Group(id="all", experiences=[truncated]),
    ]
    group_pks = stories.store(url, groups)
    stories.train(url, 1, group_pks[:2], max_uses=2)
    stories.train(url, 2, group_pks[2:3], max_uses=2)
    stories.train(url, 3, group_pks[:1], max_uses=2)
    [maze] = reader.read(group_summaries.summaries, group_pks[:1])
    assert (maze["episodes"], maze["reward"], maze["steps"], maze["excerpt"][-1]) == (2, 0.5, [1, 3], "…")
    assert found_ids(reader, kind="dropped") == ["all"]
    assert found_ids(reader, kind="partly_dropped") == ["partly"]
    assert found_ids(reader, min_step=1, max_step=1) == ["wide", "maze:0"]
    assert found_ids(reader, min_step=4) == []
    assert found_ids(reader, min_reward=0.5, max_reward=0.5) == ["maze:0"]
    assert found_ids(reader, sort="reward") == ["wide", "maze:0", "partly"]
    assert found_ids(reader, sort="-advantage", min_advantage=0.1) == ["wide", "maze:0"]
    assert found_ids(reader, text="OÙ EST L'école?") == ["maze:0"]
    assert found_ids(reader, text="οδος [A*") == ["partly"]
    assert found_ids(reader, text="f*d") == found_ids(reader, text="f.nd") == []


def test_only_a_select_gives_a_result_and_a_download_is_whole(reader):
    for sql in ("", " ; ", "-- nothing", "DROP TABLE IF EXISTS x"):
        with pytest.raises(RollbookError, match="SELECT"):
            select(reader, sql)
    with pytest.raises(RollbookError, match="authorized"):
        select(reader, "SELECT authorized FROM experiences")
    sql = (
        f"WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 600) SELECT i, '{'x' * 5000}' FROM n"
    )
    with sandboxed_cursor(reader, sql, 60) as (_, rows):
        assert [(number, len(text)) for number, text in rows] == [(number, 5000) for number in range(1, 601)]


def test_json_keeps_every_column_whatever_its_name():
    write_json(file := io.StringIO(), ["a", "a", "a_2", "a"], [[1, 2, 3, 4]])
    assert json.loads(file.getvalue()) == [{"a": 1, "a_2_2": 2, "a_2": 3, "a_4": 4}]


@pytest.mark.parametrize("storage", ["sqlite", POSTGRESQL])
def test_a_cohort_is_named_after_its_value(url, reader):
    task = task_history.TaskRow("train:0", "train", "train", "p", None, '{"extra": {"level": 0}}')
    stories.write(url, task_history.put_visit, task_history.Visit(0, task, 0, "6088abdb", [1.0, 0.0], 0.5))
    for column, name in (("extra.level", "train: extra.level = 0"), (None, "that of task train:0")):
        [cohort] = reader.read(tasks.difficulty, 1.0, column)["cohorts"]
        assert (cohort["name"], cohort["pass_rate"]) == (name, 0.5)


@pytest.mark.parametrize("storage", ["sqlite"])
def test_every_column_of_every_view_has_a_meaning(reader):
    stored = select(reader, "SELECT name FROM sqlite_master WHERE type = 'view'", 99)[1]
    described = {view: list(columns) for view, (_, columns) in VIEWS.items()}
    assert {view: select(reader, f"SELECT * FROM {view}")[0] for (view,) in stored} == described


@pytest.mark.parametrize(
    ("thinking", "answer", "info"),
    [
        ("<think>it is 4</think>\n\n", "4", {}),
        ("opened by the prompt</think>", "4<|im_end|>", {}),
        ("<think>never closed", "", {}),
        ("opened by the prompt, never closed", "", {"unclosed_thinking": True}),
        ("", "no thinking", {}),
    ],
)
def test_a_response_splits_into_its_thinking_and_its_answer(thinking, answer, info):
    assert split_thinking(thinking + answer, info) == (thinking, answer)
