"""Run TRL's GRPOTrainer on the workload that a Rollbook config describes.

The arguments are the config, a file for the results, and optionally `--vllm` and `--alternate-rewards`. On a GPU, TRL
computes in bfloat16 on float32 weights, as Rollbook does, and accumulates the gradient over micro-batches.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from rollbook import Task
from rollbook.config import Config, load_config
from rollbook.data.task_sampler import RunDatasets
from rollbook.explorer.rewards import math

GPU_MICRO_BATCH = 16  # in sequences
WITH_VLLM = "--vllm" in sys.argv


class Recorder(TrainerCallback):
    """A callback that times each step from the end of the one before, as Rollbook's `time/step` does."""

    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []
        self.lengths: list[int] = []  # the lengths of this step's samples
        self._clock = time.monotonic()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        now = time.monotonic()
        self.steps.append({"seconds": now - self._clock, "samples": len(self.lengths), "tokens": sum(self.lengths)})
        self._clock, self.lengths = now, []


def arguments(config: Config) -> GRPOConfig:
    on_gpu, samples = torch.cuda.is_available(), config.trainer.groups_per_step * config.explorer.group_size
    micro_batch = min(samples, GPU_MICRO_BATCH) if on_gpu else samples
    return GRPOConfig(
        output_dir=str(config.run_dir.with_name("trl")),
        seed=config.seed,
        max_steps=config.trainer.steps,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=samples // micro_batch,
        num_generations=config.explorer.group_size,
        max_completion_length=config.model.max_response_tokens,
        temperature=config.explorer.temperature,
        generation_kwargs=None if WITH_VLLM else {"use_cache": True},
        shuffle_dataset=False,
        learning_rate=config.trainer.learning_rate,
        lr_scheduler_type="constant",
        loss_type="grpo",
        beta=0.0,
        model_init_kwargs={"dtype": "float32"},
        bf16=on_gpu,
        use_cpu=not on_gpu,
        use_vllm=WITH_VLLM,
        vllm_mode="colocate",
        vllm_max_model_length=config.model.max_response_tokens + 512,
        gradient_checkpointing=False,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )


def train(config: Config) -> list[dict[str, float]]:
    tokenizer, recorder = AutoTokenizer.from_pretrained(config.model.path), Recorder()

    def reward(completions: list[Any], completion_ids: list[list[int]], answer: list[str], **_: Any) -> list[Any]:
        recorder.lengths += map(len, completion_ids)
        if "--alternate-rewards" in sys.argv:
            return [float(number % 2) for number in range(len(completions))]
        truncated_reward = config.explorer.truncated_reward
        return [
            math(completion[0]["content"], Task(answer=gold)) if ids[-1] == tokenizer.eos_token_id else truncated_reward
            for completion, ids, gold in zip(completions, completion_ids, answer, strict=True)
        ]

    tasks = RunDatasets.read(config).train.datasets[0]
    rows = [{"prompt": [{"role": "user", "content": task.prompt}], "answer": task.answer} for task in tasks]
    GRPOTrainer(
        model=config.model.path,
        reward_funcs=reward,
        args=arguments(config),
        train_dataset=Dataset.from_list(rows),
        callbacks=[recorder],
    ).train()
    return recorder.steps


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(train(load_config(Path(sys.argv[1]), []))))
