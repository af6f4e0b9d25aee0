"""Run TRL's GRPOTrainer on the workload that a Rollbook config describes.

The arguments are the config, a file for the results, and optionally `--vllm` and `--alternate-rewards`. On a GPU, TRL
computes in bfloat16 on float32 weights, as Rollbook does, and accumulates the gradient over micro-batches. If the
config sets `evaluation.every`, transformers' `generate` samples the held-out tasks. No step includes that time.
"""

import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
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

    def restart_clock(self) -> None:
        self._clock = time.monotonic()


class Evaluator(TrainerCallback):
    """A callback that scores one sample of each held-out task, before training and at the config's interval."""

    def __init__(self, config: Config, tasks: Sequence[Task], recorder: Recorder) -> None:
        self.evaluations: list[dict[str, float]] = []
        self._config, self._tasks, self._recorder = config, tasks, recorder
        self._tokenizer = AutoTokenizer.from_pretrained(config.model.path, padding_side="left")

    def on_step_end(self, _: Any, state: Any, *__: Any, model: Any, **___: Any) -> None:
        if state.global_step % self._config.evaluation.every == 0:
            self.evaluations.append({"step": state.global_step, "reward": self._evaluate(model), "end": time.time()})
            self._recorder.restart_clock()

    on_train_begin = on_step_end

    def _evaluate(self, model: Any) -> float:
        prompts = self._tokenizer.apply_chat_template(
            list(map(messages, self._tasks)), add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(model.device)
        sampling = {"do_sample": True, "temperature": self._config.explorer.temperature, "top_k": 0, "top_p": 1.0}
        outputs = model.generate(
            **prompts, **sampling, max_new_tokens=self._config.model.max_response_tokens, use_cache=True
        )
        rewards = []
        for task, ids in zip(self._tasks, outputs[:, prompts["input_ids"].shape[1] :].tolist(), strict=True):
            response = self._tokenizer.decode(ids, skip_special_tokens=True)
            rewards.append(score(self._config, response, task.answer, self._tokenizer.eos_token_id in ids))
        return fmean(rewards)


def messages(task: Task) -> list[dict[str, Any]]:
    return [{"role": "user", "content": task.prompt}]


def score(config: Config, response: str, answer: str, is_finished: bool) -> Any:
    return math(response, Task(answer=answer)) if is_finished else config.explorer.truncated_reward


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
        weight_decay=config.trainer.weight_decay,
        max_grad_norm=config.trainer.max_grad_norm,
        lr_scheduler_type="constant",
        loss_type="grpo",
        beta=0.0,
        mask_truncated_completions="mask_response_truncated" in config.operators,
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


def train(config: Config) -> dict[str, list[dict[str, float]]]:
    tokenizer, recorder = AutoTokenizer.from_pretrained(config.model.path), Recorder()

    def reward(completions: list[Any], completion_ids: list[list[int]], answer: list[str], **_: Any) -> list[Any]:
        recorder.lengths += map(len, completion_ids)
        if "--alternate-rewards" in sys.argv:
            return [float(number % 2) for number in range(len(completions))]
        return [
            score(config, completion[0]["content"], gold, ids[-1] == tokenizer.eos_token_id)
            for completion, ids, gold in zip(completions, completion_ids, answer, strict=True)
        ]

    datasets = RunDatasets.read(config)
    rows = [{"prompt": messages(task), "answer": task.answer} for task in datasets.train.datasets[0]]
    evaluator = Evaluator(config, list(datasets.eval[0]), recorder) if config.evaluation.every else None
    GRPOTrainer(
        model=config.model.path,
        reward_funcs=reward,
        args=arguments(config),
        train_dataset=Dataset.from_list(rows),
        callbacks=[recorder, evaluator] if evaluator else [recorder],
    ).train()
    return {"steps": recorder.steps, "evaluations": evaluator.evaluations if evaluator else []}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(train(load_config(Path(sys.argv[1]), []))))
