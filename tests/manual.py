"""Find the examples in the docs, describe how each is tested, and provide a folder to run them in.

Every forked worker imports this module, so it imports nothing heavy.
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
PAGES = ["README.md", "CONTRIBUTING.md"]
PAGES += sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md"))
FENCE = re.compile(r"^ *(`{3,}|~{3,}) *(\w*)[^\n]*\n(.*?)^ *\1", re.DOTALL | re.MULTILINE)
SHELLS = ("", "sh", "bash", "shell", "console")
STEPS = 2


@dataclass(frozen=True)
class RunBy:
    """Marks an example that another test runs. `test` has the form `file::function`."""

    test: str


@dataclass(frozen=True)
class Needs:
    """Marks an example that cannot run on a bare CPU, so it is only validated. `test` may name a test that runs it."""

    what: str
    test: str | None = None


class With:
    """Marks an example that runs with these overrides, on the tiny model or a stand-in, after `prepare(folder)`."""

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
        """The command's words, without the variables that it sets or a trailing `&`."""
        words = shlex.split(self.text.removesuffix("&"), comments=True) if self.language == "shell" else []
        return list(itertools.dropwhile(re.compile(r"\w+=").match, words))

    @property
    def is_command(self):
        return self.words[:1] == ["rollbook"]


def examples(page, text=None):
    text = (ROOT / page).read_text() if text is None else text
    for match in FENCE.finditer(text):
        line, language, body = text.count("\n", 0, match.start(3)) + 1, match[2], textwrap.dedent(match[3])
        if language in ("text", "mermaid") or (not language and "──" in body):  # This is output or a diagram.
            continue
        if language not in SHELLS:
            yield Example(page, line, language, body)
            continue
        prompt = r"\$ " if body.startswith("$ ") else ""  # A transcript's other lines are output.
        # A command continues on the next line after a backslash, or inside double quotes.
        for line_match in re.finditer(rf'^{prompt} *([^#\s](?:\\\n|"[^"]*"|.)*)', body, re.MULTILINE):
            for command in line_match[1].replace("\\\n", " ").split(" && "):
                yield Example(page, line + body.count("\n", 0, line_match.start()), "shell", command.strip())


def blocks(page, language):
    return [example.text for example in examples(page) if example.language == language]


def source_of(test):
    """Return the text of the file that holds `file::function`."""
    file, name = test.split("::")
    source = (ROOT / file).read_text()
    assert f"\ndef {name}(" in source, f"{file} has no {name}"
    return source


def _teacher(folder):
    from tests import tiny

    for part in (tiny.model(seed=1), tiny.tokenizer()):
        part.save_pretrained(folder)
    return folder


def _byte_model(folder):
    """Save a model whose byte-level tokenizer can encode any text, including tool definitions."""
    import torch
    import transformers

    from tests.explorer import stage

    torch.manual_seed(0)
    tokenizer = stage.tokenizer()
    config = transformers.LlamaConfig(**stage.text_config(tokenizer) | {"max_position_embeddings": 32768})
    for part in (transformers.LlamaForCausalLM(config), tokenizer):
        part.save_pretrained(folder)
    return _add_eos_tokens(folder)


def _vision_model(folder):
    from tests.policy import tiny_vlm

    return _add_eos_tokens(tiny_vlm.save("idefics3", folder))


def _add_eos_tokens(folder):
    """Make most bytes outside ASCII an EOS, so that a random model ends its responses."""
    import transformers

    transformers.GenerationConfig(eos_token_id=[1, *range(97, 191)]).save_pretrained(folder)
    return folder


STAND_INS = {"bytes": _byte_model, "vision": _vision_model}


def _run_in_folder(folder, arguments, output):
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
        process = forks.Process(target=_run_in_folder, args=(self.folder, arguments, output), daemon=True)
        process.start()
        self._processes.append(process)
        return process

    def start(self, command, *overrides):
        return self.command(command, str(self.config), *overrides)

    def prepare(self, coverage):
        if coverage.model != "tiny":
            self.model = STAND_INS[coverage.model](self.folder / coverage.model)
        if coverage.prepare:
            coverage.prepare(self.folder)
        return coverage.overrides

    def run_small(self, config, *overrides, command="run"):
        """Run a config on the stand-in model, by default for `STEPS` steps, and check that it trained.

        `run` forks the workers. tests/launcher/test_supervisor.py covers the launcher, which starts fresh processes.
        """
        self.config = self.folder / config
        settings = load_config(self.config, overrides)
        small = [f"trainer.steps={STEPS}"]
        if settings.model.path:
            small.append(f"model.path={self.model}")
        if settings.explorer.reward == "math":  # A random model gets no sum right, so it would learn nothing.
            small.append(f"explorer.reward={PLUGINS}:ones")
        if isinstance(settings.trainer.algorithm, dict) and "teacher" in settings.trainer.algorithm:
            small.append(f"trainer.algorithm.teacher={_teacher(self.folder / 'teacher')}")
        settings = load_config(self.config, [*small, *overrides])
        self.run_dir = settings.run_dir
        roles = ["train", "explore"] if settings.purpose == "rollouts" else ["train"]
        self.finish(*(self.start(role, *small, *overrides) for role in (roles if command == "run" else [command])))

        assert self.query("SELECT error FROM failures") == []
        assert self.query("SELECT 1 FROM experiences WHERE trainable_tokens > 0")
        if command != "explore":
            tokens = self.metric("train/tokens")
            assert list(tokens) == list(range(1, settings.trainer.steps + 1)) and min(tokens.values()) > 0
            assert any((self.run_dir / "model").iterdir())
        return settings
