"""No part of a password is shown, however its URL is mistyped. Every host here is a socket folder that is not there."""

import logging
import traceback

import pytest

from rollbook import RollbookError, open_buffer
from rollbook.config.loader import make_config
from rollbook.errors import hide_passwords
from rollbook.launcher import run_dir
from rollbook.launcher.process_setup import _Formatter
from tests.conftest import rollbook  # noqa: F401

AT = "@/book?host=/nonexistent"
MALFORMED = [
    *(f"{start}me:hunter2{AT}" for start in ("postgresql:/", "postgresql//", "postgresql:", "", "postgresql:///")),
    *(f"{start}me:hunter2{AT}" for start in ("postgres ://", "jdbc:postgresql://", "mysql://", "sqlite://", "://")),
    *(f"postgresql://me:{password}{AT}" for password in ("hun@ter2", "hun@te/r2", "hun@t?er2", "[hunter2", "hun/ter2")),
    *(
        f"postgresql:/me:{password}{AT}"
        for password in ("hun ter2", "hun=ter2", "hun#ter2", "hunter2" * 30, "1/hunter2")
    ),
    *("postgresql://me:hunter2/book", "postgresql://me:hunter2:db/book", "postgresql://me:hunter2@db:port/book"),
    *("host=/nonexistent password=hunter2", "postgresql:/book?password=hunter2"),
    "postgresql:///book&password=hunter2?host=/nonexistent",
]


def leaks(text):
    return [piece for piece in ("hun", "r2") if piece in text]


@pytest.mark.parametrize("url", MALFORMED, ids=range(len(MALFORMED)))
def test_no_command_and_no_traceback_shows_a_password(rollbook, url, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.yaml").write_text("run_dir: out\nmodel: {path: /no/model}")
    monkeypatch.setattr("rollbook.launcher.worker_main.start_logging", lambda *_: None)
    for arguments in (
        *(["status", url], ["status", ".", url], ["run", url]),
        *(["train", "config.yaml", f"{key}{url}"] for key in ("buffer.url=", "buffer=", "buffer.url:", "")),
        ["train", "config.yaml", f"explorer.engine={{name: vllm, url: '{url}'}}"],
    ):
        result = rollbook(*arguments, expect=2)
        assert not leaks(result.out + result.err), (arguments, result.err)
    for opener in (open_buffer, run_dir.open_for_import):
        with pytest.raises(RollbookError) as raised:
            opener(url)
        assert not leaks("".join(traceback.format_exception(raised.value)))
    assert not leaks(" ".join(path.name for path in tmp_path.iterdir()))


@pytest.mark.parametrize("separator", ":;")
@pytest.mark.parametrize("password", ["secret", "12 3x", "12 3 4x", "12-3 x", "12 3@x", " secret", "se:cret"])
def test_a_password_that_starts_like_a_port_or_follows_a_semicolon_is_hidden(separator, password):
    assert hide_passwords(f"postgresql://u{separator}{password}@h/db") == f"postgresql://u{separator}***@h/db"


def test_a_password_with_a_space_is_hidden_in_a_url_without_a_database():
    assert hide_passwords("Cannot use postgresql://u:12 3x@h today") == "Cannot use postgresql://u:***@h today"


def test_a_logged_traceback_hides_a_password():
    error = ValueError("cannot reach 'https://me:hun@ter2@judge/v1'")
    record = logging.LogRecord("rollbook", logging.ERROR, "", 0, "failed", (), (ValueError, error, None))
    assert _Formatter().format(record).endswith("cannot reach 'https://me:***@judge/v1'")


@pytest.mark.parametrize("url", [f"postgresql://me:hunter2{AT}", "postgresql:///book?password=hunter2"])
def test_a_config_with_a_password_is_written_for_its_owner_alone(url, tmp_path):
    run_dir.write_config(make_config({"run_dir": tmp_path, "model": {"path": "a/model"}, "buffer": {"url": url}}, []))
    assert (tmp_path / "config.yaml").stat().st_mode & 0o077 == 0


def test_a_url_to_copy_loses_its_whole_password():
    assert (
        run_dir.without_password("postgresql://me@corp:hun?ter2@db/book?sslmode=require")
        == "postgresql://me@corp@db/book"
    )


@pytest.mark.parametrize(
    "text",
    [
        *("group eval:3@10 and eval/pass@8", "http://127.0.0.1:8000/v1: 401 for me@corp", "postgresql://me@db:5432/b"),
        *("sqlite:///:memory:", "/home/me@corp/mine.py:reward", "postgresql://user:password@host:port/database"),
        "http://localhost:8000 refused me@corp",
        "http://localhost:8000 failed in /home/me@corp/mine.py",
        "sqlite:///runs/a;b@c/book.db",
    ],
)
def test_other_text_is_left_alone(text):
    assert hide_passwords(text) == text
