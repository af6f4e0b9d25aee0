"""The viewer's pages in real Chromium."""

import asyncio
import csv
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from selenium.webdriver import Keys

from rollbook import Group
from rollbook.buffer import schema
from rollbook.coordinator import run_state
from tests.analysis import stories
from tests.analysis.stories import MARKUP
from tests.analysis.viewing import chromium, viewer
from tests.policy import tiny_vlm
from tests.project import until
from tests.records import group, record

pytestmark = pytest.mark.slow


class Page:
    def __init__(self, browser, address):
        self.browser, self.address = browser, address

    def open(self, fragment, expect):
        self.browser.get(f"{self.address}#{fragment}")
        return self.wait_for(expect)

    def wait_for(self, text):
        return until(lambda: text in (shown := self.script("return document.body.innerText")) and shown, 20)

    def script(self, code):
        return self.browser.execute_script(code)

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def follow(self, text):
        self.browser.find_element("partial link text", text).click()

    def press(self, label):
        self.browser.find_element("xpath", f"//button[text()='{label}']").click()

    def run_query(self, sql):
        self.browser.execute_script("document.querySelector('textarea').value = arguments[0]", sql)
        self.press("Run")

    def values(self, selector, expression="node.textContent"):
        return self.script(f"return [...document.querySelectorAll('{selector}')].map(node => {expression})")


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """A buffer with no run folder, in which every name and text is hostile."""
    url = f"sqlite:///{tmp_path_factory.mktemp('bare')}/book.db"
    texts = dict.fromkeys(("task_id", "prompt", "response", "stop_reason"), MARKUP)
    named = Group(id=MARKUP, experiences=[record(**texts, finish_reason="length", info={MARKUP: "\ud800"})])
    groups = [
        stories.agent_group(),
        stories.doors_group(),
        named,
        stories.uneven_group(),
        *(group(n) for n in range(59)),
    ]
    stories.train(url, 1, stories.store(url, groups, ["mask_response_truncated"], 0.0)[:2], {"rollout/reward": 0.25})
    stories.write(url, run_state.put, run_state.HALTED, MARKUP)
    stories.write(url, run_state.put_metrics, 1, {MARKUP: 1.0})
    with viewer(url) as running:
        yield url, running.address


@pytest.fixture(scope="module")
def finished_address(finished):
    with viewer(finished.run_dir) as running:
        yield running.address


@pytest.fixture
def page(browser, bare):
    browser.get("about:blank")
    browser.get_log("browser")
    yield Page(browser, bare[1])
    assert [entry for entry in browser.get_log("browser") if entry["source"] != "network"] == []
    loaded = browser.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)")
    assert [name for name in loaded if not name.startswith("http://127.0.0.1:")] == []


def test_a_real_run_from_its_curves_to_one_tasks_responses(page, finished, finished_address):
    page.address = finished_address
    assert "step 6 of 6" in page.open("", "rollout/reward")
    assert page.values("figure:first-child polyline", "node.points.length") == [6]
    assert len(page.values("figure:first-child .evaluation")) == 4
    assert page.browser.title.startswith(str(finished.run_dir))

    page.follow("Groups")
    page.wait_for("train:0:0")
    page.find("select[name=kind] option[value=truncated]").click()
    truncated = finished.query("SELECT group_id FROM experiences WHERE truncate_status IS NOT NULL ORDER BY id DESC")
    expected = list(dict.fromkeys(row["group_id"] for row in truncated))
    until(lambda: page.values("td:first-child") == expected)

    page.follow(name := next(group_id for group_id in expected if group_id.startswith("train")))
    page.wait_for(f"Group {name}")
    rows = finished.query(f"SELECT * FROM experiences WHERE group_id = '{name}' ORDER BY id")
    assert page.values("article", "node.innerText.includes(`TRUNCATED`)") == [bool(r["truncate_status"]) for r in rows]
    assert page.values("article", "node.querySelectorAll(`.trained`).length") == [r["trainable_tokens"] for r in rows]
    assert len(set(page.values("article", "node.offsetTop")[:3])) == 1  # side by side
    assert len(set(page.values(".tokens span", "getComputedStyle(node).backgroundColor"))) > 1

    page.open("task?id=eval:0", "4 group(s) in all")
    assert [text.split()[1] for text in page.values("h2")] == ["6", "4", "2", "0"]


def test_curves_follow_the_run(page, bare):
    page.open("overview", "step 1: 0.25")
    stories.write(bare[0], run_state.put_metrics, 2, {"rollout/reward": 0.75})
    assert page.wait_for("step 2: 0.75")


def test_images_tool_calls_and_a_game_policy_are_shown(page):
    text = page.open("group?id=agent", "Group agent")
    until(lambda: page.values("img", "node.naturalWidth") == [24] * 4)  # the image, and the video's three frames
    assert 'zoom({"by":2})' in text
    assert "TRUNCATED: max_model_len" in text
    page.open("group?id=doors", "Group doors")
    assert page.values(".tokens span", "[node.textContent, node.className]")[:2] == [
        ["0", "trained s1"],
        ["2", "trained s3"],
    ]


def test_text_is_never_markup(page):
    def check():
        assert page.wait_for(MARKUP[:40])
        assert page.values("main script, img[src=x]") == []
        assert page.script("return window.hacked") is None

    for fragment, ready in (
        ("overview", "halted"),
        ("group?id=agent", "Group agent"),
        ("groups?text=hacked", "in all"),
    ):
        page.open(fragment, ready)
        check()
    page.follow("<img")
    page.wait_for("Group <img")
    check()
    page.follow("<img")
    page.wait_for("1 group(s) in all")
    check()
    page.open("sql", "Ctrl+Enter")
    page.run_query(f"SELECT response AS '{MARKUP}' FROM experiences")
    page.wait_for("row(s)")
    check()


def test_the_list_is_filtered_and_paged(page):
    page.open("groups", "Older groups")
    page.press("Older groups")
    page.wait_for("63 group(s) in all")
    page.find("input[name=where]").send_keys("turn = 8\n")
    page.wait_for("1 group(s) in all")
    assert page.values("td:first-child") == ["maze:0"]
    page.find("input[name=where]").send_keys(" AND rewrd > 0\n")
    assert page.wait_for("no such column: rewrd")


def test_a_finding_leads_to_its_sql_and_the_box_does_not_write(page, finished, finished_address):
    page.address = finished_address
    assert "cut_offs" in page.open("doctor", "11 checks")
    [truncated] = finished.query("SELECT count(truncate_status) AS n FROM experiences WHERE split = 'train'")
    page.follow(f"Open the SQL that finds these {truncated['n']}")
    page.press("Run")
    page.wait_for(f"{truncated['n']} row(s)")
    page.run_query("DELETE FROM records")
    assert page.wait_for("Queries are read-only")


def test_a_slow_answer_never_replaces_a_later_one(page):
    page.open("sql", "Ctrl+Enter")
    page.script("""
        const realFetch = fetch;
        window.fetch = async (...args) => {
          window.fetch = realFetch;
          const body = await (await realFetch(...args)).json();
          await new Promise((resolve) => (window.release = resolve));
          return { ok: true, json: async () => body };
        }""")
    page.run_query("SELECT 'slow'")
    page.run_query("SELECT 1.157e-5 AS quick, 0.9996, 9007199254740993")
    page.wait_for("1 row(s)")
    until(lambda: page.script("return window.release !== undefined"))
    page.script("release(); return new Promise((resolve) => setTimeout(resolve, 50))")
    assert page.values("td") == ["0.00001157", "0.9996", "9007199254740993"]


def test_numbers_and_axes_keep_their_digits(page):
    page.open("sql", "Ctrl+Enter")
    numbers = "[1.157e-5, 0.9996, 0.99999996, 0.1 + 0.2, 1234567.5].map((value) => formatNumber(value))"
    shown = page.script(f"return import('./components.js').then(({{formatNumber}}) => {numbers})")
    assert shown == ["1.157e-5", "0.9996", "0.99999996", "0.3", "1,234,567.5"]
    axes = page.script("return import('./charts.js').then(({ticks}) => [ticks(0.9996, 1), ticks(0.3, 0.1 + 0.2)])")
    assert axes == [[0.9996, 0.9997, 0.9998, 0.9999, 1], [0.3]]


def test_sparse_counts_are_not_joined(page, bare):
    for step in (1, 5):
        stories.write(bare[0], run_state.put_metrics, step, {"dropped/stale": step})
    page.open("overview?metric=dropped/stale", "step 5: 5")
    assert page.values("figure:last-child g > *", "node.tagName") == ["rect", "rect", "circle", "circle"]


def test_a_whole_result_is_downloaded_and_copied(page, tmp_path):
    page.open("sql", "Ctrl+Enter")
    page.browser.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path)})
    page.browser.set_permissions("clipboard-read", "granted")
    page.run_query("SELECT '=1+1' AS formula FROM experiences, experiences LIMIT 600")
    page.wait_for("Only the first 500 rows")
    for label, name in (("Download CSV", "result.csv"), ("Download JSON", "result.json")):
        page.press(label)
        until((tmp_path / name).exists)
    assert list(csv.reader((tmp_path / "result.csv").read_text().splitlines())) == [["formula"], *[["'=1+1"]] * 600]
    assert json.loads((tmp_path / "result.json").read_text()) == [{"formula": "=1+1"}] * 600
    page.press("Copy")
    page.wait_for("Copied.")
    assert len(page.script("return navigator.clipboard.readText()").split()) == 601
    page.press("Copy link")
    until(lambda: page.script("return navigator.clipboard.readText()") == page.browser.current_url)


def test_back_and_the_tabs_keep_the_result_and_the_place(page):
    page.open("sql", "Ctrl+Enter")
    page.run_query("SELECT 6 * 7")
    page.wait_for("1 row(s)")
    page.follow("Groups")
    page.press("Older groups")
    page.wait_for("63 group(s) in all")
    page.script("document.querySelector('.scroll').scrollTop = 900; location.hash = 'group?id=agent'")
    page.wait_for("Group agent")
    page.browser.back()
    page.wait_for("63 group(s) in all")
    assert page.values(".scroll", "node.scrollTop") == [900]
    page.find("select[name=kind]").send_keys(Keys.DOWN)
    page.wait_for("2 group(s) in all")
    assert page.script("return document.activeElement.name") == "kind"
    page.follow("SQL")
    page.wait_for("1 row(s)")
    assert page.values("td") == ["42"]
    page.run_query("SELECT 1 UNION SELECT 2")
    page.wait_for("2 row(s)")
    page.browser.back()
    until(lambda: page.values("td") == ["42"], 20)


def test_filtering_again_shows_what_has_changed(page, tmp_path):
    url = f"sqlite:///{tmp_path}/book.db"
    stories.store(url, [])
    with viewer(url) as running:
        page.address = running.address
        page.open("doctor", "Nothing was checked")
        page.open("groups?sort=-reward", "0 group(s) in all")
        stories.store(url, [group(n, (n % 7 / 8,)) for n in range(70)])
        page.press("Filter")
        page.wait_for("70 group(s) in all")
        assert page.values("td:nth-child(7)")[9:11] == ["0.75", "0.625"]


def test_a_task_shows_whole_episodes_with_their_thinking_folded(page):
    page.open("groups?text=école", "1 group(s) in all")
    assert page.values("mark") == ["ÉCOLE"]
    text = page.open("task?id=maze", "mean reward 0.5 over 2 episode(s)")
    assert len(page.values("article")) == 2
    assert all(part in text for part in ("ÉCOLE?", "last of 9 turns", "final answer"))
    assert "maybe north" not in text
    page.find(".thinking summary").click()
    page.wait_for("maybe north")
    page.open("group?id=doors", "Group doors")
    page.press("Least likely token")
    assert page.values(".target", "node.dataset.logprob") == ["-2"]


def put_served_episodes(db):
    episodes = [("waits", "open", None), ("rewarded", "ended", 1.0), ("expired", "grouped", None)]
    rows = [{"id": name, "status": status, "reward": reward, "created_at": 0} for name, status, reward in episodes]
    db.execute(schema.metadata.tables["episodes"].insert(), rows)
    call = {"id": "call", "episode_id": "waits", "turn": 0, "created_at": 0, "response": MARKUP, "data": b"tokens"}
    db.execute(schema.metadata.tables["calls"].insert(), call)


def test_waiting_episodes_and_failures_can_be_followed(page, bare):
    stories.write(bare[0], put_served_episodes)
    stories.fail(bare[0], "train:9:0", "train:9")
    page.open("overview", "1 wait for a reward")
    page.follow("1 wait for a reward")
    page.wait_for(MARKUP)
    assert page.values("article b") == ["waits"]
    for name in ("train:9:0", "train:9"):
        page.open("doctor", "Passed")
        page.browser.find_element("link text", name).click()
        page.wait_for("File my_workflow.py, line 3")


def test_a_folder_of_runs_is_compared(page, tmp_path):
    for name, rewards in (("a", (1.0, 0.0, 0.0)), ("b", (None, 1.0, 1.0))):
        stories.evaluate(url := f"sqlite:///{tmp_path}/{name}/book.db", 5, rewards)
        stories.write(url, run_state.put_metrics, 5, {"eval/reward": rewards[1]})
    with viewer(tmp_path) as running:
        page.address = running.address
        text = page.open("", "b solves 2 task(s)")
        assert "is +0.333. Its 95% paired interval is -2.54 to +3.2" in text
        assert page.values("tbody tr", "[...node.cells].slice(4, 7).map(cell => cell.textContent)") == [
            ["3", "0", "0"],
            ["3", "1", "0"],
        ]
        until(lambda: page.values("figure g", "node.classList[0]") == ["c0", "c1"])
        assert page.values("article .text")[:2] == ["worth 1.0", "worth None"]
        page.find("article:nth-child(2) a").click()
        assert "TRUNCATED" in page.wait_for("Group eval:0@5")
        assert page.browser.title.startswith(f"{tmp_path}/b")


async def zoom_in(task, chat):
    """Answer the first response with a tool's image. Rows from the third on wait until the test opens the gate."""
    while task.row["answer"] > 2 and not Path(task.row["gate"]).exists():
        await asyncio.sleep(0.05)
    await chat.send(task.prompt)
    chat.note(tool_calls=[{"name": "zoom", "arguments": {"by": 2}, "result": "a closer look", "seconds": 0.25}])
    await chat.send([{"role": "user", "content": [{"type": "image", "image": Image.new("RGB", (32, 32))}]}])


def test_a_multi_turn_run_with_images_is_followed_while_it_trains_on_postgresql(page, project, postgres):
    Image.fromarray(np.full((24, 40, 3), 99, np.uint8)).save(project.folder / "a.png")
    gate = project.folder / "gate"
    project.write_tasks([{"images": ["a.png"], "gate": str(gate)}] * 4)
    settings = (
        f"model.path={tiny_vlm.save('idefics3', project.folder / 'vlm')}",
        f"buffer.url={postgres.new_database()}",
        f"explorer.workflow={__name__}:zoom_in",
        "explorer.stop=" + json.dumps(list("abcdefghijklmnopqrstuvwxyz")),
        *("model.max_model_len=999", "model.max_response_tokens=40", "explorer.group_size=3"),
        *("trainer.steps=2", "tasks.eval_path=null", "tasks.shuffle=false"),
    )
    workers = [project.start(command, *settings) for command in ("train", "explore")]
    until(lambda: project.step() == 1 or any(worker.exitcode for worker in workers))
    assert project.step() == 1, project.output()
    with viewer(project.run_dir) as running:
        page.address = running.address
        assert "running" in page.open("overview", "step 1 of 2")
        gate.touch()
        project.finish(*workers)
        assert "The trainer's seconds in each step" in page.wait_for("step 2 of 2")

        page.open("groups?min_step=1&max_step=1&sort=reward", "2 group(s) in all")
        page.follow("train:0:0")
        text = page.wait_for("Group train:0:0")
        assert all(part in text for part in ("Answer: 1", 'zoom({"by":2})', "0.25 s", "turn 1", "step 1: advantage"))
        until(lambda: set(page.values("img", "node.naturalWidth")) == {40, 32})
        [trained] = project.query("SELECT sum(trainable_tokens) AS n FROM experiences WHERE group_id = 'train:0:0'")
        assert len(page.values("article .trained")) == trained["n"] > 0
        assert "1 finished visit(s)" in page.open("task?id=train:0", "over 3 episode(s)")
        page.open("tasks", "All 4 visits, to 4 tasks")
        page.open("served", "0 served episode(s)")
        page.open("doctor", "checks: ")
        assert "failing_tool_calls" in page.values(".badge.good")
        page.open("sql", "Ctrl+Enter")
        page.run_query("SELECT DISTINCT name FROM tool_calls")
        page.wait_for("1 row(s)")
