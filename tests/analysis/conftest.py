import os
import shutil
import sys
from dataclasses import dataclass

import pytest

from rollbook.cli.main import main
from tests.project import Project


@dataclass
class Result:
    code: int
    out: str
    err: str


@pytest.fixture
def rollbook(monkeypatch, capsys):
    """A command in this process, which is far quicker than starting one."""

    def run(*arguments, expect=0):
        with monkeypatch.context() as patched, pytest.raises(SystemExit) as ended:
            patched.setattr(sys, "argv", ["rollbook", *map(str, arguments)])
            patched.setattr(os, "_exit", sys.exit)
            main()
        result = Result(ended.value.code, *capsys.readouterr())
        assert expect in (None, result.code), result
        return result

    return run


@pytest.fixture(scope="session")
def finished(tmp_path_factory, tiny_model):
    """A run of 6 steps with checkpoints at 2, 4 and 6, for tests that only read it."""
    with Project(tmp_path_factory.mktemp("finished"), tiny_model) as project:
        settings = ("trainer.steps=6", "trainer.save_every=2", "trainer.keep_checkpoints=3", "evaluation.every=2")
        project.run(*settings, "operators=[mask_response_truncated]")
        yield project


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished.run_dir, tmp_path / "copy")
