"""The examples in the docs, the lines of the tables that say how each is tested, and a folder to run them in.

Every worker imports this module, so it imports nothing heavy.
"""

import itertools
import os
import re
import shlex
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

from rollbook.config import load_config
from tests.project import PLUGINS, Project, _command, forks

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md"))]
FENCE = re.compile(r"^ *(`{3,}|~{3,}) *(\w*)[^\n]*\n(.*?)^ *\1", re.DOTALL | re.MULTILINE)
SHELLS = ("", "sh", "bash", "shell", "console")
STEPS = 2


@dataclass(frozen=True)
class RunBy:
    """Another test runs it, named as `file::function`."""

    test: str


@dataclass(frozen=True)
class Needs:
    """It cannot run on a bare CPU. Its settings and arguments are checked, and `test` may name what runs it."""

    what: str
    test: str | None = None


class With:
    """It runs with these overrides, on the tiny model or one of `STAND_INS`, after `prepare(folder)`."""

    def __init__(self, *overrides, model="tiny", prepare=None, slow=False):
        self.overrides, self.model, self.prepare, self.slow = overrides, model, prepare, slow


@dataclass(frozen=True)
class Example:
    """A fenced block, or one command of a shell block."""

    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def words(self):
        """A command's words, without the variables that it sets or a last `&`."""
        words = shlex.split(self.text.removesuffix("&"), comments=True) if self.language == "shell" else []
        return list(itertools.dropwhile(re.compile(r"\w+=").match, words))

    @property
    def is_command(self):
        return self.words[:1] == ["rollbook"]


def examples(page, text=None):
    text = (ROOT / page).read_text() if text is None else text
    for match in FENCE.finditer(text):
        line, language, body = text.count("\n", 0, match.start(3)) + 1, match[2], textwrap.dedent(match[3])
        if language == "text" or (not language and "──" in body):  # output, or a diagram
            continue
        if language not in SHELLS:
            yield Example(page, line, language, body)
            continue
        prompt = r"\$ " if body.startswith("$ ") else ""  # in a transcript, the other lines are output
        for found in re.finditer(rf"^{prompt} *([^#\s](?:\\\n|.)*)", body, re.MULTILINE):
            for command in found[1].replace("\\\n", " ").split(" && "):
                yield Example(page, line + body.count("\n", 0, found.start()), "shell", command.strip())


def blocks(page, language):
    return [each.text for each in examples(page) if each.language == language]


def source_of(test):
    """The text of the file that holds `file::function`."""
    file, name = test.split("::")
    source = (ROOT / file).read_text()
    assert f"\ndef {name}(" in source, f"{file} has no {name}"
    return source


def _teacher(folder):
    from tests import tiny

    for part in (tiny.model(seed=1), tiny.tokenizer()):
        part.save_pretrained(folder)
    return folder


def _bytes(folder):
    """It can read any text, and tools."""
    import torch
    import transformers

    from tests.explorer import stage

    torch.manual_seed(0)
    words = stage.tokenizer()
    config = transformers.LlamaConfig(**stage.text_config(words) | {"max_position_embeddings": 32768})
    for part in (transformers.LlamaForCausalLM(config), words):
        part.save_pretrained(folder)
    return _ending_by_chance(folder)


def _vision(folder):
    from tests.policy import tiny_vlm

    return _ending_by_chance(tiny_vlm.save("idefics3", folder))


def _ending_by_chance(folder):
    """Makes an EOS of most bytes outside ASCII."""
    import transformers

    transformers.GenerationConfig(eos_token_id=[1, *range(97, 191)]).save_pretrained(folder)
    return folder


STAND_INS = {"bytes": _bytes, "vision": _vision}


def _at_home(folder, arguments, output):
    os.chdir(folder)
    sys.path.append(str(folder))
    os.environ.update(HOME=str(folder), ALFWORLD_DATA=str(folder / "alfworld"))
    _command(arguments, output)


class Reader(Project):
    """A project whose folder is also the working folder and the home of its commands."""

    def __init__(self, folder, model):
        super().__init__(folder, model)
        self.model = model

    def command(self, *arguments):
        output = self.folder / f"{arguments[0]}.out"
        process = forks.Process(target=_at_home, args=(self.folder, arguments, output), daemon=True)
        process.start()
        self._processes.append(process)
        return process

    def start(self, command, *overrides):
        return self.command(command, str(self.config), *overrides)

    def prepare(self, how):
        if how.model != "tiny":
            self.model = STAND_INS[how.model](self.folder / how.model)
        if how.prepare:
            how.prepare(self.folder)
        return how.overrides

    def run_small(self, config, *overrides, command="run"):
        """Runs a config on the stand-in, for `STEPS` unless the overrides say otherwise, and checks that it trained.

        `run` starts the sides as forks. The launcher, which starts them cold, has tests/launcher/test_supervisor.py.
        """
        self.config = self.folder / config
        settings = load_config(self.config, overrides)
        small = [f"trainer.steps={STEPS}"]
        if settings.model.path:
            small.append(f"model.path={self.model}")
        if settings.explorer.reward == "math":  # a random model gets no sum right, so nothing would be learned
            small.append(f"explorer.reward={PLUGINS}:ones")
        if isinstance(settings.trainer.algorithm, dict) and "teacher" in settings.trainer.algorithm:
            small.append(f"trainer.algorithm.teacher={_teacher(self.folder / 'teacher')}")
        settings = load_config(self.config, [*small, *overrides])
        self.run_dir = settings.run_dir
        both = ["train", "explore"] if settings.purpose == "rollouts" else ["train"]
        self.finish(*(self.start(side, *small, *overrides) for side in (both if command == "run" else [command])))

        assert self.query("SELECT error FROM failures") == []
        assert self.query("SELECT 1 FROM experiences WHERE trainable_tokens > 0")
        if command != "explore":
            tokens = self.metric("train/tokens")
            assert list(tokens) == list(range(1, settings.trainer.steps + 1)) and min(tokens.values()) > 0
            assert any((self.run_dir / "model").iterdir())
        return settings
