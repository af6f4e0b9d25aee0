"""The viewer's pages in real Chromium."""

import pytest

from rollbook import Group
from rollbook.coordinator import run_state
from tests.analysis import stories
from tests.analysis.stories import MARKUP
from tests.analysis.viewing import chromium, viewer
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
    groups = [stories.agent_group(), stories.doors_group(), named, *(group(n) for n in range(60))]
    stories.train(url, 1, stories.store(url, groups, ["mask_response_truncated"], 0.0)[:2], {"rollout/reward": 0.25})
    stories.write(url, run_state.put, run_state.HALTED, MARKUP)
    stories.write(url, run_state.put_metrics, 1, {MARKUP: 1.0})
    with viewer(url) as running:
        yield url, running.address


@pytest.fixture
def page(browser, bare):
    browser.get("about:blank")
    browser.get_log("browser")
    yield Page(browser, bare[1])
    assert [entry for entry in browser.get_log("browser") if entry["source"] != "network"] == []
    loaded = browser.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)")
    assert [name for name in loaded if not name.startswith("http://127.0.0.1:")] == []


def test_a_real_run_from_its_curves_to_one_tasks_responses(page, finished):
    with viewer(finished.run_dir) as running:
        page.address = running.address
        assert "step 6 of 6" in page.open("", "rollout/reward")
        assert page.values("figure:first-child polyline", "node.points.length") == [6]

        page.follow("Groups")
        page.wait_for("train:0:0")
        page.find("select[name=kind] option[value=truncated]").click()
        truncated = finished.query(
            "SELECT group_id FROM experiences WHERE truncate_status IS NOT NULL ORDER BY id DESC"
        )
        expected = list(dict.fromkeys(row["group_id"] for row in truncated))
        until(lambda: page.values("td:first-child") == expected)

        page.follow(name := next(group_id for group_id in expected if group_id.startswith("train")))
        page.wait_for(f"Group {name}")
        rows = finished.query(f"SELECT * FROM experiences WHERE group_id = '{name}' ORDER BY id")
        assert page.values("article", "node.innerText.includes(`TRUNCATED`)") == [
            bool(r["truncate_status"]) for r in rows
        ]
        assert page.values("article", "node.querySelectorAll(`.trained`).length") == [
            r["trainable_tokens"] for r in rows
        ]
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
    page.find("textarea").clear()
    page.find("textarea").send_keys(f"SELECT response AS '{MARKUP}' FROM experiences")
    page.find("button").click()
    page.wait_for("row(s)")
    check()


def test_the_list_is_filtered_and_paged(page):
    page.open("groups", "Older groups")
    page.find("p button").click()
    page.wait_for("63 group(s) in all")
    page.find("input[name=where]").send_keys("turn = 1\n")
    page.wait_for("1 group(s) in all")
    assert page.values("td:first-child") == ["agent"]
    page.find("input[name=where]").send_keys(" AND rewrd > 0\n")
    assert page.wait_for("no such column: rewrd")


def test_a_finding_leads_to_its_sql_and_the_box_does_not_write(page, finished):
    with viewer(finished.run_dir) as running:
        page.address = running.address
        assert "cut_offs" in page.open("doctor", "12 checks")
        [truncated] = finished.query("SELECT count(truncate_status) AS n FROM experiences WHERE split = 'train'")
        page.follow(f"The SQL that lists all {truncated['n']}")
        page.find("button").click()
        page.wait_for(f"{truncated['n']} row(s)")
        page.find("textarea").clear()
        page.find("textarea").send_keys("DELETE FROM records")
        page.find("button").click()
        assert page.wait_for("Queries are read-only")
