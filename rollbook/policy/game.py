"""A PyTorch network that picks one of a game's legal actions, as a policy.

Its records have an action id for each decision in `tokens`, and `observations` and `legal` in `inputs`.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rollbook import plugins
from rollbook.errors import ConfigError
from rollbook.experience import Experience
from rollbook.policy.base import PolicyOutput
from rollbook.policy.state_dict import WeightLoadError, read_tensors, trainable_state_dict, write_tensors

NEVER = -1e9  # an illegal action's logit. It is finite so that 0 times it is 0.
WEIGHTS, DESCRIPTION = "model.safetensors", "policy.json"


class Mlp(torch.nn.Sequential):
    """For any game whose observation is an array with `observations` numbers."""

    def __init__(self, observations: int, actions: int, hidden: Sequence[int] = (256, 256)) -> None:
        sizes = [observations, *hidden]
        layers = [(torch.nn.Linear(*pair), torch.nn.ReLU()) for pair in zip(sizes, hidden, strict=False)]
        super().__init__(*(each for pair in layers for each in pair), torch.nn.Linear(sizes[-1], actions))

    def forward(self, observations: torch.Tensor, legal: torch.Tensor) -> Any:  # type: ignore[override]
        flat, expected = observations.reshape(len(observations), -1), self[0].in_features
        if flat.shape[1] != expected:
            raise ConfigError(f"The network takes {expected} observations, but the game gives {flat.shape[1]} numbers.")
        return super().forward(flat)


class GamePolicy:
    def __init__(self, network: plugins.Spec, folder: Path | None, device: torch.device) -> None:
        """`folder` holds weights to start from."""
        self._network, self._device = network, device
        self.module: torch.nn.Module = plugins.build("network", network).eval()
        if folder:
            try:
                stored = read_tensors(folder / WEIGHTS)
                for name, tensor in trainable_state_dict(self.module, frozen=True).items():
                    tensor.data.copy_(stored[name].view_as(tensor))
            except (WeightLoadError, KeyError, RuntimeError) as error:
                raise ConfigError(f"{folder} holds no weights for this network: {error}") from error
        self.module.to(device)

    @classmethod
    def saved_in(cls, folder: Path) -> "GamePolicy":
        if not (folder / DESCRIPTION).is_file():
            raise ConfigError(f"{folder} holds no game policy. Name a finished run's `model` folder.")
        return cls(json.loads((folder / DESCRIPTION).read_bytes())["network"], folder, torch.device("cpu"))

    def save(self, folder: Path) -> None:
        folder.mkdir()
        write_tensors(trainable_state_dict(self.module, frozen=True), folder / WEIGHTS)
        (folder / DESCRIPTION).write_text(json.dumps({"format": 1, "network": self._network}))

    def distribution(self, observations: np.ndarray, legal: np.ndarray, temperature: float) -> torch.Tensor:
        """Logprobs [decisions, actions]. At temperature 0 the likeliest action has them all."""
        allowed = torch.from_numpy(legal).to(self._device)
        logits = self.module(torch.from_numpy(observations).to(self._device).float(), allowed)
        if logits.shape != allowed.shape:
            raise ConfigError(f"The network scores {logits.shape[-1]} actions, but the game has {allowed.shape[-1]}.")
        logits = (logits / temperature if temperature not in (0, 1) else logits).masked_fill(~allowed, NEVER)
        if not temperature:
            logits = logits.masked_fill(logits < logits.amax(-1, keepdim=True), NEVER)
        logprobs: torch.Tensor = logits.log_softmax(-1)
        return logprobs

    def validate_record(self, record: Experience) -> str | None:
        if not record.action_mask.any():
            return None
        count, observations, legal = len(record.tokens), record.inputs.get("observations"), record.inputs.get("legal")
        if (
            observations is None
            or legal is None
            or legal.ndim != 2
            or {observations.shape[:1], legal.shape[:1]} != {(count,)}
        ):
            return "inputs_do_not_match"
        playable = record.tokens.max() < legal.shape[1] and legal[np.arange(count), record.tokens].all()
        return None if playable else "illegal_action"

    def micro_batches(self, records: Sequence[Experience], budget: int) -> list[list[int]]:
        batches: list[list[int]] = []
        size = 0
        for position, record in enumerate(records):
            size += len(record.tokens)
            if not batches or size > budget or record.temperature != records[position - 1].temperature:
                batches.append([])
                size = len(record.tokens)
            batches[-1].append(position)
        return batches

    def score(self, records: Sequence[Experience], entropy: bool = False) -> PolicyOutput:
        mask = np.concatenate([record.action_mask for record in records])
        observations, legal = (
            np.concatenate([r.inputs[name] for r in records])[mask] for name in ("observations", "legal")
        )
        every = self.distribution(observations, legal.astype(np.bool_), records[0].temperature)
        actions = torch.from_numpy(np.concatenate([record.tokens for record in records])[mask]).to(self._device)
        logprobs = every.gather(1, actions.long()[:, None])[:, 0]
        return PolicyOutput(logprobs, -(every.exp() * every).sum(-1) if entropy else None, every)
