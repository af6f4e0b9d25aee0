"""The `alfworld` environment and its tasks, read from the folder that `alfworld-download` fills."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from rollbook.envs.text_games import TextGame
from rollbook.errors import ConfigError


class AlfWorld(TextGame):
    """Plays the row's `game`, a `game.tw-pddl` file under ALFWORLD_DATA. A win scores 1."""

    package: ClassVar[str] = "alfworld"

    def start(self, idle_env: Any, seed: int, row: dict[str, Any]) -> Any:
        import textworld
        from alfworld.agents.environment.alfred_tw_env import AlfredDemangler

        if "game" not in row:
            raise ConfigError("An ALFWorld task needs a `game` column. Set tasks.path to {name: alfworld}.")
        path = str(_data_folder() / row["game"])
        if idle_env is None:
            return textworld.start(path, textworld.EnvInfos(admissible_commands=True, won=True), [AlfredDemangler])
        idle_env.load(path)
        return idle_env


def games(split: str = "train") -> Iterator[dict[str, str]]:
    """Yield a task for each solvable game of a split, except the kinds that ALFWorld itself does not support."""
    folder = _data_folder() / "json_2.1.1" / split
    if not (paths := sorted(folder.glob("**/game.tw-pddl"))):
        raise ConfigError(f"{folder} holds no ALFWorld games. Run alfworld-download, or set ALFWORLD_DATA.")
    for path in paths:
        game = path.relative_to(_data_folder()).as_posix()
        if "movable" not in game and "Sliced" not in game and json.loads(path.read_bytes()).get("solvable"):
            yield {"game": game}


def _data_folder() -> Path:
    return Path(os.environ.get("ALFWORLD_DATA", "~/.cache/alfworld")).expanduser()
