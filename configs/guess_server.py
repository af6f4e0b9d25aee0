"""An OpenEnv server of a guessing game. It needs the `openenv` package, which may be in another environment."""

import random
import re

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Guess(Action):
    text: str


class Hint(Observation):
    text: str


class GuessingGame(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed: int | None = None) -> Hint:
        self._secret = random.Random(seed).randint(1, 9)
        return Hint(text="Guess my number from 1 to 9. Reply with one digit.")

    def step(self, action: Guess) -> Hint:
        digits = re.findall(r"[0-9]", action.text)
        if len(digits) != 1:
            return Hint(text="Reply with one digit.")
        if int(digits[0]) == self._secret:
            return Hint(text="Right.", reward=1.0, done=True)
        return Hint(text="Higher." if int(digits[0]) < self._secret else "Lower.")

    @property
    def state(self) -> State:
        return State()


app = create_fastapi_app(GuessingGame, Guess, Hint, max_concurrent_envs=64)

if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=8001, log_level="warning")
