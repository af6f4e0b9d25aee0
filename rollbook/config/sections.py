"""Every config key, with its default and its limits. docs/config.md is generated from these models."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, field_validator, model_validator

from rollbook import plugins
from rollbook.buffer.storages import SCHEMES, scheme_of
from rollbook.errors import ConfigError
from rollbook.plugins import Options


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}.")
    return value


def _file_or_function(value: Any) -> Any:
    if not isinstance(value, str | Path | dict | None):
        raise ValueError(f"expected a file's path or {{name: ..., option: value}}, not {value!r:.60}.")
    return value


Component = Any  # a name or {name: ..., option: value}; `plugins` checks it and words the errors
Whole = Annotated[int, BeforeValidator(_not_boolean), Field(ge=0, lt=2**31)]
Count = Annotated[Whole, Field(ge=1)]
Real = Annotated[float, BeforeValidator(_not_boolean)]
Seconds = Annotated[Real, Field(gt=0, le=1e7)]
Device = Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")]

Source = Annotated[Path | dict[str, Any] | None, BeforeValidator(_file_or_function)]

# Where components are named, and of what kind.
COMPONENTS = {
    "model.policy": "policy",
    "explorer.engine": "engine",
    "explorer.workflow": "workflow",
    "explorer.reward": "reward",
    "buffer.storage": "storage",
    "buffer.strategy": "strategy",
    "operators": "operator",
    "trainer.algorithm": "algorithm",
}


class Model(Options):
    path: str | None = Field(None, min_length=1, description="A Hugging Face name or a folder. A game needs none.")
    policy: Component = Field("language", description="How the model is loaded and scored.")
    max_model_len: Count | None = Field(None, description="Tokens of prompt and reply together. Null: the model's own.")
    max_prompt_tokens: Count | None = Field(None, description="A longer prompt ends its episode, marked.")
    max_response_tokens: Count = Field(512, description="The cap on one reply.")
    chat_template: str | None = Field(None, description="Jinja text, or a file of it, in place of the tokenizer's.")

    @model_validator(mode="after")
    def _language_model_is_named(self) -> Self:
        if self.path is None and plugins.split("policy", self.policy)[0] == "language":
            raise ValueError("'model.path' is required.")
        return self


class Tasks(Options):
    path: Source = Field(None, description="A file, or `{name: ...}`. Null: a trainer uses up the buffer and ends.")
    eval_path: Source = Field(None, description="Held-out tasks, scored before and after training.")
    prompt_key: str | None = Field(None, description="The prompt's column, if it has none of the usual names.")
    answer_key: str | None = Field(None, description="The answer's column, likewise.")
    workflow_key: str | None = Field("workflow", description="The column in which a row may name its workflow.")
    epochs: Count | None = Field(None, description="Passes over the tasks. Null: as many as the steps need.")


class Judging(Options):
    """The options that any reward takes beside its own."""

    weight: Real = 1.0
    part: str | None = None  # its name under `rewards` in `info`; by default the reward's own
    batch: bool | None = None  # whether it takes a group's replies at once; by default, as its class says
    workers: Whole = Field(0, le=256)  # processes of its own


class Explorer(Options):
    engine: Component = Field("torch", description="What generates.")
    workflow: Component = Field("single_turn", description="What an episode is.")
    reward: Component = Field("math", description="What judges a finished episode, or a list of such.")
    group_size: Count = Field(8, le=4096, description="Episodes a task.")
    temperature: Real = Field(1.0, ge=0, description="0 takes the likeliest token.")
    top_p: Real = Field(1.0, gt=0, le=1, description="1 turns it off.")
    top_k: Whole = Field(0, description="0 turns it off.")
    stop: list[Annotated[str, Field(min_length=1)]] = Field([], description="Strings that end a reply.")
    truncated_reward: Real | None = Field(None, description="A cut-off episode's reward. Null: it is not judged.")
    drop_old_turns: bool = Field(False, description="Make room in a full context, rather than end the episode.")
    shared_loop: bool = Field(False, description="Run your workflow's episodes on one event loop, not one each.")
    concurrency: Count = Field(256, description="Episodes that one explorer runs at once.")
    timeout: Seconds = Field(3600.0, description="Seconds for one try of a workflow, or for an operator.")
    reward_timeout: Seconds = Field(60.0, description="Seconds for one try of a reward.")
    retries: Whole = Field(2, description="Further tries of a workflow or a reward that fails.")
    max_failed_tasks: Count = Field(10, description="The run ends when this many tasks in a row fail.")
    device: Device = Field("auto", description="auto, cpu, cuda or cuda:N.")

    def judges(self) -> list[tuple[Component, Judging]]:
        """Each reward's own spec, and how it is to be run and weighed."""
        judges = []
        for spec in self.reward if isinstance(self.reward, list) else [self.reward]:
            name, options = plugins.split("reward", spec)
            common = {key: options.pop(key) for key in Judging.model_fields if key in options}
            inner = ("function", options["function"]) if name == "trl" and "function" in options else ("reward", name)
            try:
                judges.append(({"name": name, **options}, Judging(**{"part": plugins.label(*inner)} | common)))
            except ValidationError as error:
                raise ConfigError(f"The reward {plugins.label(*inner)}: {plugins.explain(error, Judging)}") from error
        if len({judging.part for _, judging in judges}) < len(judges):
            raise ConfigError("Two entries of explorer.reward have one name. Tell them apart with `part: some_name`.")
        return judges


class Evaluation(Options):
    every: Count | None = Field(None, description="Also evaluate every this many steps.")
    samples: Count = Field(1, le=4096, description="Episodes a held-out task.")
    temperature: Real | None = Field(None, ge=0, description="Null: the explorer's.")


class Buffer(Options):
    storage: Component = Field("sql", description="sql, file or queue. By default it follows `url`.")
    url: str | None = Field(None, description="Null: a place in `run_dir`.")
    strategy: Component = Field("fifo", description="fifo, random, lru, lfu or priority.")
    max_uses: Count = Field(1, description="Steps that one group may train.")
    where: str | None = Field(None, description="Read only groups with a record that meets this SQL condition.")
    capacity: Count | None = Field(None, description="Groups that may wait for their first use.")
    keep_steps: Whole | None = Field(None, description="Remove used-up groups after this many steps. Null: never.")
    max_dropped_groups: Count = Field(200, description="The run ends when this many groups in a row cannot train.")

    @model_validator(mode="before")
    @classmethod
    def _storage_follows_url(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not isinstance(given.get("url"), str):
            return given
        implied = SCHEMES.get(scheme_of(given["url"]))
        name, _ = plugins.split("storage", given.get("storage", implied or "sql"))
        if name in SCHEMES.values() and name != implied:
            schemes = " or ".join(f"{scheme}://" for scheme, storage in SCHEMES.items() if storage == name)
            raise ValueError(f"with storage '{name}', url must start with {schemes}.")
        return {"storage": name} | given


class Trainer(Options):
    algorithm: Component = Field("grpo", description="How credit is given, and what the loss is.")
    steps: Count = Field(100, description="Raise it to continue a finished run.")
    groups_per_step: Count = Field(4, description="Groups in a step's batch.")
    mini_batches: Count = Field(1, description="Optimizer updates that a batch is split into, by groups.")
    epochs: Count = Field(1, le=1000, description="Passes over a step's batch.")
    learning_rate: Real = Field(1e-6, ge=0, description="Of AdamW.")
    warmup_steps: Whole = Field(0, description="Steps over which the learning rate rises linearly.")
    weight_decay: Real = Field(0.0, ge=0, description="Of AdamW.")
    max_grad_norm: Real = Field(1.0, gt=0, description="Gradients are clipped to this norm.")
    micro_batch_tokens: Count = Field(2048, description="Tokens in one pass. It sets memory, not the result.")
    save_every: Count = Field(50, description="Steps between checkpoints.")
    keep_checkpoints: Count = Field(2, description="Older ones are deleted.")
    device: Device = Field("auto", description="auto, cpu, cuda or cuda:N.")


class Sync(Options):
    method: Literal["checkpoint"] = Field("checkpoint", description="Weights travel as files in `run_dir`.")
    interval: Count = Field(1, description="Publish weights every this many steps.")
    max_staleness: Whole | None = Field(
        0, description="Bound on `step - 1 - policy_version`. By default `interval - 1`. Null: no bound."
    )

    @model_validator(mode="after")
    def _bound_fits_interval(self) -> Self:
        if "max_staleness" not in self.model_fields_set:
            vars(self)["max_staleness"] = self.interval - 1
        if self.max_staleness is not None and self.max_staleness < self.interval - 1:
            raise ValueError(
                f"max_staleness must be at least interval - 1 = {self.interval - 1}, or the steps between two syncs "
                "would have nothing to train on."
            )
        return self

    @property
    def lockstep(self) -> bool:
        """Whether the two sides take turns."""
        return self.max_staleness == self.interval - 1


class Config(Options):
    run_dir: Path = Field(description="The run's folder. If it holds a run, that run is resumed.")
    seed: Whole = Field(0, description="Of all sampling.")
    max_restarts: Whole = Field(3, description="How often `rollbook run` restarts each side after a crash.")
    operators: list[Component] = Field([], description="Run in order on each group.")
    model: Model
    tasks: Tasks = Tasks()
    explorer: Explorer = Explorer()
    evaluation: Evaluation = Evaluation()
    buffer: Buffer = Buffer()
    trainer: Trainer = Trainer()
    sync: Sync = Field(default_factory=Sync)

    @field_validator("operators", "tasks", "explorer", "evaluation", "buffer", "trainer", "sync", mode="before")
    @classmethod
    def _empty_section(cls, value: Any, info: Any) -> Any:
        return value if value is not None else [] if info.field_name == "operators" else {}

    @model_validator(mode="after")
    def _step_fits_capacity(self) -> Self:
        if self.buffer.capacity is not None and self.buffer.capacity < self.trainer.groups_per_step:
            raise ValueError("buffer.capacity must be at least trainer.groups_per_step, or no step could fill.")
        return self

    def components(self) -> Iterator[tuple[str, Component]]:
        """The kind and the spec of every component that this config names."""
        for key, kind in COMPONENTS.items():
            section, _, name = key.rpartition(".")
            specs = [getattr(getattr(self, section), name)] if section else self.operators
            for spec in [spec for spec, _ in self.explorer.judges()] if kind == "reward" else specs:
                yield kind, spec
