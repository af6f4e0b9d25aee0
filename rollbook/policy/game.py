"""A policy for games: a PyTorch network that picks one of the legal actions.

In its records, `tokens` holds the action id of each decision, and `inputs` holds the `observations` and `legal` masks.
"""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from rollbook import plugins
from rollbook.errors import ConfigError
from rollbook.experience import Experience
from rollbook.policy.base import PolicyOutput
from rollbook.policy.state_dict import WeightLoadError, read_tensors, trainable_state_dict, write_tensors

MASKED_LOGIT = -1e9  # It is finite, so that multiplying it by a probability of 0 gives 0.
WEIGHTS_FILE, CONFIG_FILE = "model.safetensors", "policy.json"


class Mlp(torch.nn.Sequential):
    """A multi-layer perceptron for any game whose observation is an array of `observations` numbers."""

    def __init__(self, observations: int, actions: int, hidden: Sequence[int] = (256, 256)) -> None:
        sizes = [observations, *hidden]
        layers: list[torch.nn.Module] = []
        for in_features, out_features in itertools.pairwise(sizes):
            layers += [torch.nn.Linear(in_features, out_features), torch.nn.ReLU()]
        super().__init__(*layers, torch.nn.Linear(sizes[-1], actions))

    def forward(self, observations: torch.Tensor, legal: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        flat, expected = observations.reshape(len(observations), -1), self[0].in_features
        if flat.shape[1] != expected:
            raise ConfigError(f"The network takes {expected} observations, but the game gives {flat.shape[1]} numbers.")
        return super().forward(flat)


class GamePolicy:
    dtype = torch.float32
    tokenizer = None

    def __init__(self, network: plugins.Spec, folder: Path | None, device: torch.device) -> None:
        """Build the network, and load its initial weights from `folder` if there is one."""
        self._network, self._device = network, device
        self.module: torch.nn.Module = plugins.build("network", network).eval()
        if folder:
            try:
                stored = read_tensors(folder / WEIGHTS_FILE)
                for name, tensor in trainable_state_dict(self.module, frozen=True).items():
                    tensor.data.copy_(stored[name].view_as(tensor))
            except (WeightLoadError, KeyError, RuntimeError) as error:
                raise ConfigError(f"{folder} holds no weights for this network: {error}") from error
        self.module.to(device)

    @classmethod
    def saved_in(cls, folder: Path) -> "GamePolicy":
        """Load a policy that `save` has written, on the CPU."""
        if not (folder / CONFIG_FILE).is_file():
            raise ConfigError(f"{folder} holds no game policy. Name a finished run's `model` folder.")
        return cls(json.loads((folder / CONFIG_FILE).read_bytes())["network"], folder, torch.device("cpu"))

    def save(self, folder: Path) -> None:
        folder.mkdir()
        write_tensors(trainable_state_dict(self.module, frozen=True), folder / WEIGHTS_FILE)
        (folder / CONFIG_FILE).write_text(json.dumps({"format": 1, "network": self._network}))

    def distribution(self, observations: np.ndarray, legal: np.ndarray, temperature: float) -> torch.Tensor:
        """Return logprobs of shape [decisions, actions]. Temperature 0 gives the likeliest action probability 1."""
        allowed = torch.from_numpy(legal).to(self._device)
        logits = self.module(torch.from_numpy(observations).to(self._device).float(), allowed)
        if logits.shape != allowed.shape:
            raise ConfigError(f"The network scores {logits.shape[-1]} actions, but the game has {allowed.shape[-1]}.")
        logits = (logits / temperature if temperature not in (0, 1) else logits).masked_fill(~allowed, MASKED_LOGIT)
        if not temperature:
            logits = logits.masked_fill(logits < logits.amax(-1, keepdim=True), MASKED_LOGIT)
        return logits.log_softmax(-1)

    def validate_record(self, record: Experience) -> str | None:
        if not record.action_mask.any():
            return None
        count, observations, legal = len(record.tokens), record.inputs.get("observations"), record.inputs.get("legal")
        if observations is None or legal is None or observations.shape[:1] != (count,) or legal.shape[:-1] != (count,):
            return "inputs_do_not_match"
        is_legal = record.tokens.max() < legal.shape[1] and legal[np.arange(count), record.tokens].all()
        return None if is_legal else "illegal_action"

    def micro_batches(self, records: Sequence[Experience], max_tokens: int) -> list[list[int]]:
        batches: list[list[int]] = []
        size = 0
        for position, record in enumerate(records):
            size += len(record.tokens)
            if not batches or size > max_tokens or record.temperature != records[position - 1].temperature:
                batches.append([])
                size = len(record.tokens)
            batches[-1].append(position)
        return batches

    def score(self, records: Sequence[Experience], entropy: bool = False, hidden: bool = False) -> PolicyOutput:
        """Run one micro-batch forward. A game network exposes no hidden state, so `hidden` is ignored."""
        mask = np.concatenate([record.action_mask for record in records])
        observations = np.concatenate([record.inputs["observations"] for record in records])[mask]
        legal = np.concatenate([record.inputs["legal"] for record in records])[mask].astype(np.bool_)
        distribution = self.distribution(observations, legal, records[0].temperature)
        actions = torch.from_numpy(np.concatenate([record.tokens for record in records])[mask]).to(self._device)
        logprobs = distribution.gather(1, actions.long()[:, None])[:, 0]
        return PolicyOutput(logprobs, -(distribution.exp() * distribution).sum(-1) if entropy else None, distribution)
