"""An engine without a model, and the turns that a model of each family would write."""

import asyncio

from rollbook import Task
from rollbook.config import Config
from rollbook.engines.base import Generation, LanguageEngine
from rollbook.explorer.rollout import RolloutRunner


class ScriptedEngine(LanguageEngine):
    """Gives the responses in order, and then repeats the last. One without a stop token counts as truncated."""

    def __init__(self, tokenizer, responses):
        self.tokenizer, self.max_model_len, self._responses = tokenizer, 2**16, list(responses)

    async def generate(self, request):
        tokens = self.tokenizer.encode(self._responses.pop(0) if self._responses[1:] else self._responses[0])
        reasons = ("stop", "eos") if tokens[-1] in self.tokenizer.eos_ids else ("length", "max_response_tokens")
        return Generation(tokens, [0.0] * len(tokens), [0] * len(tokens), *reasons)

    def abort(self, request):
        raise NotImplementedError

    async def load(self, weights):
        raise NotImplementedError


def records(tokenizer, workflow, responses, prompt="Well?", size=1, reward="tests.plugins:constant"):
    config = Config(
        run_dir="unused", model={"path": "none"}, explorer={"workflow": workflow, "reward": reward, "retries": 0}
    )

    async def run():
        runner = RolloutRunner(config, ScriptedEngine(tokenizer, responses))
        return await runner.start(Task(id="t", prompt=prompt), "g", size)

    rollout = asyncio.run(run())
    assert rollout.failures == []
    return rollout.group.experiences


def prompt_of(tokenizer, record):
    return tokenizer.decode(record.tokens[~record.action_mask])
