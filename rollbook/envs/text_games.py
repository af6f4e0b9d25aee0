"""What TextWorld and ALFWorld share: Gymnasium's interface here, and the game itself in another process.

Their engines are not thread-safe, overwrite `sys.argv` and map memory that they never free. So a few processes hold
all the games, and keep finished ones to load the next into.
"""

import re
import threading
import uuid
from abc import abstractmethod
from collections import defaultdict
from typing import Any, ClassVar

from pydantic import Field, PrivateAttr

from rollbook.errors import require_extra
from rollbook.plugins import Options
from rollbook.utils.subprocess_worker import SubprocessWorker

Step = tuple[str, float, bool, bool, dict[str, Any]]

_lock = threading.Lock()
_hosts: defaultdict[int, SubprocessWorker] = defaultdict(SubprocessWorker)  # in the explorer
_playing: defaultdict[int, set[str]] = defaultdict(set)  # likewise: the games in each host
_live: dict[str, Any] = {}  # in a host
_idle: defaultdict[type, list[Any]] = defaultdict(list)  # likewise


class TextGame(Options):
    package: ClassVar[str]  # also the name of the extra that installs it

    show_commands: bool = True  # list the admissible commands under each observation
    processes: int = Field(2, ge=1)
    timeout: float = Field(300.0, gt=0)  # seconds for one step, or to make and load a game
    _key: str = PrivateAttr(default_factory=lambda: uuid.uuid4().hex)
    _host: int | None = PrivateAttr(None)
    _score: float = PrivateAttr(0.0)

    def model_post_init(self, _: Any) -> None:
        require_extra(self.package)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        self.close()
        with _lock:
            self._host = min(range(self.processes), key=lambda number: len(_playing[number]))
            _playing[self._host].add(self._key)
        state = self._ask(_begin, self, seed or 0, options or {})
        self._score = 0.0
        return self._observation(state), state

    def step(self, action: str) -> Step:
        """The reward is the share of the game's whole score that this step won."""
        state = self._ask(_step, self, " ".join(action.strip().partition("\n")[0].split())[:150])
        gain, self._score = state["score"] - self._score, state["score"]
        return self._observation(state), gain, state["won"] or state["lost"], False, state

    def close(self) -> None:
        if self._host is not None:
            _playing[self._host].discard(self._key)
            self._ask(_end, self)
            self._host = None

    @abstractmethod
    def start(self, idle: Any, seed: int, row: dict[str, Any]) -> Any:
        """In a host: a TextWorld environment with the task's game loaded. `idle` is one to reuse, or None."""

    def accepts(self, command: str) -> bool:
        return True

    def describe(self, state: Any) -> str:
        return str(state.feedback).strip()

    def _ask(self, function: Any, *arguments: Any) -> Any:
        if self._host is None:
            raise RuntimeError("call reset before step")
        with _lock:
            host = _hosts[self._host]
        return host.run(self.timeout, function, *arguments)

    def _observation(self, state: dict[str, Any]) -> str:
        commands = f"\n\nCommands: {', '.join(state['admissible_commands'])}" if self.show_commands else ""
        return f"{state['text']}{commands}"


def _begin(game: TextGame, seed: int, row: dict[str, Any]) -> dict[str, Any]:
    idle = _idle[type(game)]
    env = game.start(idle.pop() if idle else None, seed, row)
    summary = _summary(game, env.reset())
    _live[game._key] = env, summary
    return summary


def _step(game: TextGame, command: str) -> dict[str, Any]:
    if game._key not in _live:
        raise RuntimeError("the game was lost with its process")
    env, summary = _live[game._key]
    command = _plain(command)
    listed = {_plain(each): each for each in summary["admissible_commands"]}.get(command)
    if listed or game.accepts(command):
        summary = _summary(game, env.step(listed or command)[0])
    else:
        summary = summary | {"text": "Nothing happens."}
    _live[game._key] = env, summary
    return dict(summary)


def _plain(command: str) -> str:
    """One command in lower case, with no character that an interpreter would take for its own."""
    return " ".join(re.sub(r"[^\w ',-]", " ", command, flags=re.ASCII).lower().split())


def _end(game: TextGame) -> None:
    if game._key in _live:
        _idle[type(game)].append(_live.pop(game._key)[0])


def _summary(game: TextGame, state: Any) -> dict[str, Any]:
    return {
        "text": game.describe(state),
        "admissible_commands": list(state["admissible_commands"] or ()),
        "score": (state.get("score") or 0) / (state.get("max_score") or 1),
        "won": bool(state["won"]),
        "lost": bool(state["lost"]),
    }
