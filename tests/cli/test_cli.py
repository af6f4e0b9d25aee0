import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest

import rollbook
from rollbook import open_buffer
from rollbook.cli import formatting
from rollbook.cli.init import addition_tasks
from rollbook.config import load_config
from tests.records import group

HOSTILE = '=HYPERLINK("x") [red]a[/red] \x1b[2J'


def cli(*arguments, cwd=None, python=()):
    command = [sys.executable, *python, "-m", "rollbook.cli", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd)


@pytest.fixture
def buffer_dir(tmp_path):
    with open_buffer(f"sqlite:///{tmp_path}/book.db") as buffer:
        buffer.put([group("a", [-1.0], response=HOSTILE)])
    return tmp_path


def test_the_public_api_is_small():
    exported = ["Buffer", "Experience", "Group", "Lease", "LeaseLost", "RollbookError", "Run", "Task"]
    assert rollbook.__all__ == [*exported, "open_buffer", "open_run", "train"]


def test_help_and_sql_import_nothing_heavy(buffer_dir):
    for arguments in (["--help"], ["sql", buffer_dir, "SELECT 1"]):
        result = cli(*arguments, python=["-X", "importtime"])
        imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert (result.returncode, "typer" in imported) == (0, True)
        assert not imported & {"torch", "transformers", "ray", "pyarrow"}


def test_text_stays_text_in_every_format(buffer_dir):
    table, as_csv, as_json = (
        cli("sql", buffer_dir, "SELECT response, reward FROM experiences", "--format", name).stdout
        for name in ("table", "csv", "json")
    )
    assert "[red]a[/red] \\x1b[2J" in table
    assert list(csv.reader(io.StringIO(as_csv))) == [["response", "reward"], [f"'{HOSTILE}", "-1.0"]]
    assert json.loads(as_json) == [{"response": HOSTILE, "reward": -1.0}]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sql", ".", "SELECT rewrd FROM experiences"], "no such column: rewrd"),
        (["sql", ".", "DELETE FROM records"], "read-only"),
        (["sql", "nowhere", "SELECT 1"], "nowhere holds no run"),
        (["sql", "sqlite:///nowhere", "SELECT 1"], "no buffer at"),
        (["run", "nowhere"], "Cannot read the config"),
    ],
)
def test_a_mistake_gets_a_short_message_and_no_traceback(buffer_dir, arguments, message):
    result = cli(*arguments, cwd=buffer_dir)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr
    assert not (buffer_dir / "nowhere").exists()


def test_init_writes_a_valid_config_and_never_overwrites(tmp_path):
    assert cli("init", "my: start", cwd=tmp_path).returncode == 0
    assert load_config(tmp_path / "my: start/config.yaml").run_dir.name == "my: start"
    (tmp_path / "my: start/my_reward.py").write_text("# edited")
    assert "Nothing was written" in cli("init", "my: start", cwd=tmp_path).stderr
    assert (tmp_path / "my: start/my_reward.py").read_text() == "# edited"


def test_no_held_out_sum_is_in_the_training_file_either_way_round():
    files = {name: Path("configs/sums", name).read_text() for name in addition_tasks()}
    assert files == addition_tasks()
    train, held_out = (
        {frozenset(json.loads(line)["question"][8:-1].split(" + ")) for line in text.splitlines()}
        for text in files.values()
    )
    assert (len(held_out), train & held_out) == (50, set())


@pytest.mark.parametrize(("is_terminal", "expected"), [(True, "\\x1b[2J"), (False, "\x1b[2J")])
def test_csv_escapes_control_characters_on_a_terminal_alone(capsys, monkeypatch, is_terminal, expected):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    formatting.print_result("csv", ["response"], [["\x1b[2J"]])
    assert capsys.readouterr().out.split() == ["response", expected]
