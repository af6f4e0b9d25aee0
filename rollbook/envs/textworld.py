"""The `textworld` environment, which generates a game from each task's seed, and those games' walkthroughs for SFT."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from filelock import FileLock
from pydantic import Field

from rollbook.data import Row
from rollbook.envs.text_games import TextGame
from rollbook.errors import import_extra
from rollbook.explorer.workflows.one_turn import initial_messages
from rollbook.utils import atomic_io

# These commands address the interpreter, not the game. They write files, ask questions back, or turn its reports off.
_META = re.compile(r"\b(save|restore|restart|quit|q|undo|script|transcript|unscript|replay|recording|tw-\S*)\b")


class TextWorld(TextGame):
    """Plays the file in `folder` that a row's `game` column names. Other rows get a generated game, which is cached."""

    package: ClassVar[str] = "textworld"

    rooms: int = Field(2, ge=1)
    objects: int = Field(4, ge=1)
    quest_length: int = Field(2, ge=1)
    folder: Path = Path("~/.cache/rollbook/textworld")

    def start(self, idle_env: Any, seed: int, row: dict[str, Any]) -> Any:
        import textworld

        if idle_env is not None:
            idle_env.close()
        path = self.folder.expanduser() / row["game"] if row.get("game") else self._generate(seed)
        infos = textworld.EnvInfos(admissible_commands=True, score=True, max_score=True, won=True, lost=True)
        env = textworld.start(str(path), infos)
        env.seed(seed + 1)
        return env

    def accepts(self, command: str) -> bool:
        return bool(command) and not _META.search(command)

    def clean(self, feedback: str) -> str:
        """Remove the banner, the status line and runs of blank lines."""
        text = re.sub(r"(?s)\A.*\$\$[^\n]*\n", "", feedback)
        return re.sub(r"\n\s*\n\s*", "\n\n", re.sub(r"(?m)^>.*$", "", text)).strip()

    def _generate(self, seed: int) -> Path:
        import textworld

        name = f"{textworld.__version__}-{self.rooms}-{self.objects}-{self.quest_length}-{seed}"
        folder = self.folder.expanduser().absolute() / name
        with FileLock(folder.with_name(f".{name}.lock")):
            if not folder.exists():
                options = textworld.GameOptions()
                options.seeds, options.nb_rooms, options.nb_objects = seed, self.rooms, self.objects
                options.quest_length = self.quest_length
                with atomic_io.atomic_path(folder) as partial:
                    options.path = str(partial / "game.z8")
                    textworld.make(options)
        return folder / "game.z8"


def walkthroughs(
    count: int, first: int = 0, env: dict[str, Any] | None = None, system_prompt: str | None = None
) -> Iterator[Row]:
    """Yield a winning conversation for each seed's game. `env` and `system_prompt` should be those of the workflow."""
    textworld = import_extra("textworld", "textworld")
    options = {key: value for key, value in (env or {}).items() if key != "name"}
    with contextlib.closing(TextWorld(**options)) as game:
        for seed in range(first, first + count):
            observation, _ = game.reset(seed=seed)
            messages = initial_messages(system_prompt, observation)
            for command in textworld.Game.load(str(game._generate(seed).with_suffix(".json"))).walkthrough:
                observation, *_ = game.step(command)
                messages += [{"role": "assistant", "content": command}, {"role": "user", "content": observation}]
            yield {"messages": messages[:-1], "seed": seed}
