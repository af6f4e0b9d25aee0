"""The base of TextWorld and ALFWorld: a Gymnasium-style environment whose game runs in a worker process.

Their interpreters are not thread-safe, overwrite `sys.argv` and map memory that they never free. So a few worker
processes hold all the games, and reuse the interpreter of a finished game for the next one.
"""

import re
import threading
import uuid
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable
from typing import Any, ClassVar, TypedDict, TypeVar

from pydantic import Field, PrivateAttr

from rollbook.errors import require_extra
from rollbook.plugins import Options
from rollbook.utils.subprocess_worker import SubprocessWorker

T = TypeVar("T")


class GameState(TypedDict):
    text: str
    admissible_commands: list[str]
    score: float  # the fraction of the game's maximum score
    won: bool
    lost: bool


# These live in the explorer's process.
_workers_lock = threading.Lock()
_workers: defaultdict[int, SubprocessWorker] = defaultdict(SubprocessWorker)
_games_by_worker: defaultdict[int, set[str]] = defaultdict(set)
# These live in each worker process, and hold TextWorld's untyped environments.
_running_envs: dict[str, tuple[Any, GameState]] = {}
_idle_envs: defaultdict[type, list[Any]] = defaultdict(list)


class TextGame(Options):
    package: ClassVar[str]  # The extra that installs this package has the same name.

    show_commands: bool = True  # If true, each observation lists the admissible commands.
    processes: int = Field(2, ge=1)
    timeout: float = Field(300.0, gt=0)  # seconds for one step, or to generate and load a game
    _game_id: str = PrivateAttr(default_factory=lambda: uuid.uuid4().hex)
    _worker_index: int | None = PrivateAttr(None)
    _score: float = PrivateAttr(0.0)

    def model_post_init(self, _: object) -> None:
        require_extra(self.package)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, GameState]:
        self.close()
        with _workers_lock:
            self._worker_index = min(range(self.processes), key=lambda index: len(_games_by_worker[index]))
            _games_by_worker[self._worker_index].add(self._game_id)
        state = self._in_worker(_reset, seed or 0, options or {})
        self._score = 0.0
        return self._observation(state), state

    def step(self, action: str) -> tuple[str, float, bool, bool, GameState]:
        """Play the action's first line. The reward is the fraction of the game's maximum score that this step won."""
        first_line = action.strip().partition("\n")[0]
        state = self._in_worker(_step, " ".join(first_line.split())[:150])
        reward = state["score"] - self._score
        self._score = state["score"]
        return self._observation(state), reward, state["won"] or state["lost"], False, state

    def close(self) -> None:
        if self._worker_index is not None:
            _games_by_worker[self._worker_index].discard(self._game_id)
            self._in_worker(_close)
            self._worker_index = None

    @abstractmethod
    def start(self, idle_env: Any, seed: int, row: dict[str, Any]) -> Any:
        """Return a TextWorld environment with the task's game loaded. It runs in a worker, and may reuse `idle_env`."""

    def accepts(self, command: str) -> bool:
        """Return whether a command that is not among the admissible ones may still be sent to the game."""
        return True

    def clean(self, feedback: str) -> str:
        """Return the game's output as the model should see it."""
        return feedback.strip()

    def _in_worker(self, function: Callable[..., T], *arguments: object) -> T:
        if self._worker_index is None:
            raise RuntimeError("call reset before step")
        with _workers_lock:
            worker = _workers[self._worker_index]
        return worker.run(self.timeout, function, self, *arguments)

    def _observation(self, state: GameState) -> str:
        commands = f"\n\nCommands: {', '.join(state['admissible_commands'])}" if self.show_commands else ""
        return f"{state['text']}{commands}"


def _reset(game: TextGame, seed: int, row: dict[str, Any]) -> GameState:
    idle_envs = _idle_envs[type(game)]
    env = game.start(idle_envs.pop() if idle_envs else None, seed, row)
    state = _game_state(game, env.reset())
    _running_envs[game._game_id] = env, state
    return state


def _step(game: TextGame, command: str) -> GameState:
    if game._game_id not in _running_envs:
        raise RuntimeError("the game was lost when its worker process ended")
    env, state = _running_envs[game._game_id]
    command = _normalize(command)
    admissible = {_normalize(listed): listed for listed in state["admissible_commands"]}.get(command)
    if admissible or game.accepts(command):
        state = _game_state(game, env.step(admissible or command)[0])
    else:
        state["text"] = "Nothing happens."
    _running_envs[game._game_id] = env, state
    return state


def _close(game: TextGame) -> None:
    if game._game_id in _running_envs:
        env, _ = _running_envs.pop(game._game_id)
        _idle_envs[type(game)].append(env)


def _normalize(command: str) -> str:
    """Return a command in lower case, without the characters that are special to an interpreter."""
    return " ".join(re.sub(r"[^\w ',-]", " ", command, flags=re.ASCII).lower().split())


def _game_state(game: TextGame, env_state: Any) -> GameState:
    return {
        "text": game.clean(str(env_state.feedback)),
        "admissible_commands": list(env_state["admissible_commands"] or ()),
        "score": (env_state.get("score") or 0) / (env_state.get("max_score") or 1),
        "won": bool(env_state["won"]),
        "lost": bool(env_state["lost"]),
    }
