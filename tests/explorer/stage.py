"""Tiny random models with a byte tokenizer, on the real engine, scripted to give the responses that a test needs.

Only the sampling noise is rigged, so the logprobs are still the model's own.
"""

import asyncio
import math

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rollbook import Task
from rollbook.config import Config
from rollbook.engines.torch import sampler
from rollbook.engines.torch.engine import TorchEngine
from rollbook.experience import episode_positions
from rollbook.explorer.rollout import RolloutRunner
from rollbook.policy.causal_lm import LanguagePolicy
from rollbook.policy.tokenizer import ChatTokenizer
from tests import tiny

END = "<|im_end|>"
TEMPLATE = open("configs/tools.jinja").read()  # noqa: SIM115


def tokenizer(*special, template=TEMPLATE, **names):
    alphabet = ["<pad>", END, "<|im_start|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    inner = Tokenizer(models.BPE({token: id_ for id_, token in enumerate(alphabet)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    inner.add_special_tokens([*alphabet[:3], *special, *names.values()])
    options = {"eos_token": END, "pad_token": "<pad>", "chat_template": template, "extra_special_tokens": names}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **options)


def text_config(byte_tokenizer):
    ids = {"bos_token_id": None, "eos_token_id": 1, "pad_token_id": 0}
    return (
        tiny.GROUPED
        | ids
        | {"vocab_size": len(byte_tokenizer), "max_position_embeddings": 8192, "initializer_range": 0.1}
    )


def policy(template=TEMPLATE, **options):
    torch.manual_seed(0)
    byte_tokenizer = tokenizer(template=template)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**text_config(byte_tokenizer)))
    return LanguagePolicy(model, ChatTokenizer(byte_tokenizer), **options)


class Prompted(TorchEngine):
    """`script` is a list with a response for record turn, or a function of the prompt's text."""

    def __init__(self, policy, script):
        super().__init__(policy)
        self._script, self._scripted_ids = script, {}
        self._runner._noise = self._rigged_noise

    def _rigged_noise(self, sequences, vocabulary_size):
        noise = torch.zeros(len(sequences), 2, width := sampler.bucket_count(vocabulary_size))
        for row, sequence in enumerate(sequences):
            token = self._response_ids(sequence.response.request)[len(sequence.response.tokens)]
            noise[row, 0, token // width] = noise[row, 1, token % width] = 1e4
        return noise

    def _response_ids(self, request):
        if request not in self._scripted_ids:
            text = self.tokenizer.decode(request.tokens)
            turn = text.count("<|im_start|>assistant") - 1
            response = self._script(text) if callable(self._script) else self._script[min(turn, len(self._script) - 1)]
            self._scripted_ids[request] = self.tokenizer.encode(response + END)
        return self._scripted_ids[request]


def play(workflow, script, task=None, size=1, on=None, model=None, **explorer):
    """Return the rollout of one task. `on` is the policy to sample from."""
    model = {"path": "tiny", "max_response_tokens": 400} | (model or {})
    explorer = {"workflow": workflow, "reward": "tests.plugins:constant", "retries": 0} | explorer
    config = Config(run_dir="unused", model=model, explorer=explorer)

    async def run():
        engine = Prompted(on or policy(), script) if script else TorchEngine(on or policy())
        return await RolloutRunner(config, engine).start(task or Task(id="t", prompt="Well?"), "g", size)

    return asyncio.run(run())


def records(*arguments, **options):
    """Return the records of a rollout in which no episode may fail."""
    rollout = play(*arguments, **options)
    assert rollout.failures == []
    return rollout.group.experiences


def by_episode(experiences):
    return [[experiences[position] for position in positions] for positions in episode_positions(experiences)]


def gap(on, experiences):
    """Return the largest difference between the sampler's logprobs and the trainer's."""
    experiences = [record for record in experiences if record.action_mask.any()]
    assert [on.validate_record(record) for record in experiences] == [None] * len(experiences)
    sampled = np.concatenate([record.logprobs[record.action_mask] for record in experiences])
    worst = float(np.abs(on.score(experiences).logprobs.detach().numpy() - sampled).max())
    assert math.isfinite(worst)
    return worst
