"""Every config key, with its default and its limits. docs/config.md is generated from these models.

The settings of one set of tasks or examples.

The settings of `rollbook run` itself: how many processes it starts, and where.

The kinds of value that config keys take.
"""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, field_validator, model_validator

from rollbook import plugins
from rollbook.buffer.storages import SCHEMES, scheme_of
from rollbook.errors import ConfigError
from rollbook.experience import EXPERT
from rollbook.plugins import Options


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}.")
    return value


def _file_or_function(value: Any) -> Any:
    if not isinstance(value, str | Path | dict):
        raise ValueError(f"expected a file's path or {{name: ..., option: value}}, not {value!r:.60}.")
    return value


DataKind = Literal["rollouts", "sft", "preference"]  # of the rows of `tasks.path`
Component = Any  # a name or {name: ..., option: value}; `plugins` checks it and words the errors
NonNegativeInt = Annotated[int, BeforeValidator(_not_boolean), Field(ge=0, lt=2**31)]
PositiveInt = Annotated[NonNegativeInt, Field(ge=1)]
Float = Annotated[float, BeforeValidator(_not_boolean)]
Seconds = Annotated[Float, Field(gt=0, le=1e7)]
Device = Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")]
Source = Annotated[Path | dict[str, Any], BeforeValidator(_file_or_function)]


class Resources(Options):
    cpus: Float = Field(1.0, ge=0, description="Cores that Ray reserves for each, and its number of threads there.")
    gpus: Float = Field(0.0, ge=0, description="GPUs that each gets. Ray takes fractions. Local ranks always use one.")

    @model_validator(mode="after")
    def _gpus_are_whole(self) -> Self:
        if any(count > 1 and count % 1 for count in (self.cpus, self.gpus)):
            raise ValueError("cpus and gpus must be whole numbers, or less than 1.")
        return self


class LauncherConfig(Options):
    name: Literal["local", "ray"] = Field("local", description="Processes on this machine, or Ray actors.")
    address: str | None = Field(None, min_length=1, description="A running Ray cluster's, or auto. Null: start one.")
    explorers: PositiveInt = Field(1, le=4096, description="Explorers, each with an engine.")
    ranks: PositiveInt = Field(1, le=4096, description="Processes that the trainer is sharded over.")
    explorer: Resources = Resources()
    trainer: Resources = Resources()
    judge: Resources = Resources()

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, given: Any) -> Any:
        given = {"name": given} if isinstance(given, str) else given
        named = isinstance(given, dict) and isinstance(given.get("name"), str)
        return given | {"name": given["name"].lower()} if named else given

    @model_validator(mode="after")
    def _settings_apply(self) -> Self:
        if self.name == "local" and (self.address or self.judge != Resources()):
            raise ValueError("address and judge need `name: ray`.")
        if self.name == "local" and (self.explorer.gpus % 1 or self.trainer.gpus % 1):
            raise ValueError("without Ray, gpus must be whole numbers. With 0, the sides share what this machine has.")
        if self.trainer.gpus > 1:
            raise ValueError("trainer.gpus is for each rank, which uses one at most. Raise `ranks` instead.")
        return self


class ExampleColumns(Options):
    prompt_key: str | None = Field(None, description="The prompt's column, if it has none of the usual names.")
    response_key: str | None = Field(None, description="For SFT, the column of the reply to learn.")


class Columns(ExampleColumns):
    answer_key: str | None = Field(None, description="The answer's column. `a.b` reaches into a column.")
    chosen_key: str | None = Field(None, description="For DPO, the column of the better reply.")
    rejected_key: str | None = Field(None, description="For DPO, the column of the worse reply.")


class TaskColumns(Columns):
    workflow_key: str | Literal[False] | None = Field(
        None, description="The column that names a row's workflow, even as code. Null: `workflow`, for built-in ones."
    )


class NamedSet(TaskColumns):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")
    path: Source
    workflow: Component = None  # by default the explorer's
    reward: Component = None  # likewise


class TaskSet(NamedSet):
    weight: Float = Field(1.0, gt=0)


class ExpertConfig(ExampleColumns):
    path: Source = Field(description="Conversations to imitate.")
    warmup_steps: NonNegativeInt = Field(0, description="The first steps, which are SFT alone.")
    groups_per_step: NonNegativeInt = Field(0, description="Examples that join each later batch.")
    weight: Float = Field(1.0, ge=0, description="Of their SFT loss in those batches.")

    def as_set(self) -> TaskSet:
        return TaskSet(name=EXPERT, **self.model_dump(include={"path", *ExampleColumns.model_fields}))


log = logging.getLogger(__name__)

DEFAULT_STEPS = 100

# Where components are named, and of what kind.
COMPONENTS = {
    "model.policy": "policy",
    "explorer.engine": "engine",
    "explorer.workflow": "workflow",
    "explorer.reward": "reward",
    "evaluation.reward": "reward",
    "buffer.storage": "storage",
    "buffer.strategy": "strategy",
    "operators": "operator",
    "trainer.algorithm": "algorithm",
    "monitors": "monitor",
}


class LoraConfig(Options):
    rank: PositiveInt = Field(16, description="Of each adapter.")
    alpha: Float = Field(32.0, gt=0, description="An adapter's output is scaled by `alpha / rank`.")
    targets: str | list[str] = Field("all-linear", description="PEFT's `target_modules`.")
    merge: bool = Field(True, description="Merge the adapter into `model/`, and keep it in `model/adapter/` too.")


class ModelConfig(Options):
    path: str | None = Field(None, min_length=1, description="A Hugging Face name or a folder. A game needs none.")
    policy: Component = Field("language", description="How the model is loaded and scored.")
    max_model_len: PositiveInt | None = Field(
        None, description="Tokens of prompt and reply together. Null: the model's own."
    )
    max_prompt_tokens: PositiveInt | None = Field(None, description="A longer prompt ends its episode, marked.")
    max_response_tokens: PositiveInt = Field(512, description="The cap on one reply.")
    chat_template: str | None = Field(None, description="Jinja text, or a file of it, in place of the tokenizer's.")
    dtype: Literal["auto", "float32", "bfloat16"] = Field(
        "auto", description="Of the arithmetic: bfloat16 on CUDA, else float32. Trained weights stay float32."
    )
    lora: LoraConfig | None = Field(None, description="Train adapters alone. `{}` takes the defaults.")

    @model_validator(mode="after")
    def _language_model_is_named(self) -> Self:
        if self.path is None and plugins.split("policy", self.policy)[0] == "language":
            raise ValueError("'model.path' is required.")
        if (self.lora or self.dtype == "bfloat16") and plugins.split("policy", self.policy)[0] == "game":
            raise ValueError("lora and dtype are for language models.")
        return self


class TasksConfig(TaskColumns):
    path: Source | None = Field(
        None, description="A file, or `{name: ...}`. Null: a trainer uses up the buffer and ends."
    )
    eval_path: Source | None = Field(None, description="Held-out tasks, scored before and after training.")
    sources: list[TaskSet] = Field([], description="In place of `path`: several sets, each with a name and a weight.")
    shuffle: bool = Field(False, description="Take each epoch's rows in a seeded random order.")
    epochs: PositiveInt | None = Field(
        None, description="Passes over the tasks. Unless `trainer.steps` is set, all are trained."
    )


class RewardOptions(Options):
    """The options that any reward takes beside its own."""

    weight: Float = 1.0
    part: str | None = None  # its name under `rewards` in `info`; by default the reward's own
    batch: bool | None = None  # whether it takes a group's replies at once; by default, as its class says
    workers: NonNegativeInt = Field(0, le=256)  # processes of its own


class ExplorerConfig(Options):
    engine: Component = Field("torch", description="What generates: torch or vllm.")
    workflow: Component = Field("single_turn", description="What an episode is.")
    reward: Component = Field("math", description="What judges a finished episode, or a list of such.")
    group_size: PositiveInt = Field(8, le=4096, description="Episodes a task.")
    temperature: Float = Field(1.0, ge=0, description="0 takes the likeliest token.")
    top_p: Float = Field(1.0, gt=0, le=1, description="1 turns it off.")
    top_k: NonNegativeInt = Field(0, description="0 turns it off.")
    stop: list[Annotated[str, Field(min_length=1)]] = Field(
        [], description="Strings that end a response. The response keeps the one that ended it."
    )
    truncated_reward: Float | None = Field(
        None,
        description="Reward of a truncated episode. Null: it is not trained on, "
        "and evaluation counts it as the lowest reward.",
    )
    drop_old_turns: bool = Field(False, description="Make room in a full context, rather than end the episode.")
    shared_loop: bool = Field(False, description="Run your workflow's episodes on one event loop, not one each.")
    concurrency: PositiveInt = Field(256, description="Episodes that one explorer runs at once.")
    timeout: Seconds = Field(3600.0, description="Seconds for one try of a workflow, or for an operator.")
    reward_timeout: Seconds = Field(
        60.0, description="Seconds for one try of a reward. `llm_judge` has its own `timeout`."
    )
    retries: NonNegativeInt = Field(2, description="Further tries of a workflow or a reward that fails.")
    max_failed_tasks: PositiveInt = Field(10, description="The run ends when this many tasks in a row fail.")
    device: Device = Field("auto", description="auto, cpu, cuda or cuda:N.")

    def for_set(self, own: NamedSet) -> Self:
        """These settings with a set's own workflow and reward."""
        changes = {name: value for name in ("workflow", "reward") if (value := getattr(own, name)) is not None}
        return self.model_copy(update=changes)

    def rewards(self) -> list[tuple[Component, RewardOptions]]:
        """Each reward's own spec, and how it is to be run and weighed."""
        judges = []
        for spec in self.reward if isinstance(self.reward, list) else [self.reward]:
            name, options = plugins.split("reward", spec)
            common = {key: options.pop(key) for key in RewardOptions.model_fields if key in options}
            inner = ("function", options["function"]) if name == "trl" and "function" in options else ("reward", name)
            try:
                judges.append(({"name": name, **options}, RewardOptions(**{"part": plugins.label(*inner)} | common)))
            except ValidationError as error:
                raise ConfigError(
                    f"The reward {plugins.label(*inner)}: {plugins.explain(error, RewardOptions)}"
                ) from error
        if len({judging.part for _, judging in judges}) < len(judges):
            raise ConfigError("Two entries of explorer.reward have one name. Tell them apart with `part: some_name`.")
        return judges


class EvaluationConfig(Options):
    every: PositiveInt | None = Field(None, description="Also evaluate every this many steps.")
    samples: PositiveInt = Field(1, le=4096, description="Episodes a held-out task.")
    temperature: Float | None = Field(None, ge=0, description="Null: the explorer's.")
    top_p: Float | None = Field(None, gt=0, le=1, description="Likewise.")
    top_k: NonNegativeInt | None = Field(None, description="Likewise.")
    max_response_tokens: PositiveInt | None = Field(None, description="Null: the model's.")
    reward: Component = Field(None, description="The reward for held-out tasks. Null: `explorer.reward`.")
    pass_reward: Float = Field(1.0, description="The least reward that counts as a pass in pass@k.")
    sets: list[NamedSet] = Field([], description="In place of `tasks.eval_path`: several named sets.")

    def is_due(self, version: int, evaluated: int | None, final: bool) -> bool:
        if evaluated is not None and evaluated >= version:
            return False
        return version == 0 or final or bool(self.every and version // self.every > (evaluated or 0) // self.every)


class BufferConfig(Options):
    storage: Component = Field("sql", description="sql, file or queue. By default it follows `url`.")
    url: str | None = Field(None, description="Null: a place in `run_dir`.")
    strategy: Component = Field("fifo", description="fifo, random, lru, lfu or priority.")
    max_uses: PositiveInt = Field(1, description="Steps that one group may train.")
    where: str | None = Field(None, description="Read only groups with a record that meets this SQL condition.")
    capacity: PositiveInt | None = Field(None, description="Groups that may wait for their first use.")
    keep_steps: NonNegativeInt | None = Field(
        None, description="Remove used-up groups after this many steps. Null: never."
    )
    max_dropped_groups: PositiveInt = Field(
        200, description="The run ends when this many groups in a row cannot train."
    )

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


class TrainerConfig(Options):
    algorithm: Component = Field("grpo", description="How credit is given, and what the loss is.")
    steps: PositiveInt | None = Field(
        None,
        description="Raise it to continue a finished run. Null: until `tasks.epochs`, or a buffer without tasks, "
        "is used up; otherwise 100.",
    )
    groups_per_step: PositiveInt = Field(4, description="Groups in a step's batch.")
    mini_batches: PositiveInt = Field(1, description="Optimizer updates that a batch is split into, by groups.")
    epochs: PositiveInt = Field(1, le=1000, description="Passes over a step's batch.")
    learning_rate: Float = Field(1e-6, ge=0, description="Of AdamW.")
    warmup_steps: NonNegativeInt = Field(0, description="Steps over which the learning rate rises linearly.")
    schedule: Literal["constant", "linear", "cosine"] = Field("constant", description="How it then falls.")
    decay_steps: PositiveInt | None = Field(
        None, description="The step after which it reaches 0. Null: the run's last."
    )
    weight_decay: Float = Field(0.0, ge=0, description="Of AdamW.")
    max_grad_norm: Float = Field(1.0, gt=0, description="Gradients are clipped to this norm.")
    max_logprob_gap: Float | None = Field(
        None,
        gt=0,
        description="The run stops when the mean on-policy logprob gap is above this. "
        "Null: 0.01 in float32, else 0.15.",
    )
    max_zero_advantage_steps: PositiveInt = Field(
        25, description="The run stops after this many steps in a row in which every advantage is 0."
    )
    micro_batch_tokens: PositiveInt | None = Field(
        None, description="Tokens in a micro-batch. It sets memory, not the result. Null: what fits a GPU, else 2048."
    )
    gradient_checkpointing: bool | None = Field(
        None, description="Compute each layer twice, to save memory. Null: when a GPU's memory requires it."
    )
    offload_optimizer: bool | None = Field(
        None, description="Keep AdamW's moments in the host's memory. Null: when they do not fit the GPU."
    )
    expert: ExpertConfig | None = Field(
        None, description="Written examples, for an SFT warm-up or to mix into batches."
    )
    save_every: PositiveInt = Field(50, description="Steps between checkpoints.")
    keep_checkpoints: PositiveInt = Field(2, description="Older ones are deleted.")
    device: Device = Field("auto", description="auto, cpu, cuda or cuda:N.")


class SyncConfig(Options):
    method: Literal["auto", "checkpoint", "nccl", "cuda_ipc"] = Field(
        "auto", description="How weights travel. `auto` is `cuda_ipc` on a shared GPU, and otherwise `checkpoint`."
    )
    host: str | None = Field(None, min_length=1, description="The trainer's address for `nccl`. Null: its rank 0's.")
    interval: PositiveInt = Field(1, description="Publish weights every this many steps.")
    max_staleness: NonNegativeInt | None = Field(
        0, description="Bound on `step - 1 - policy_version`. By default `interval - 1`. Null: no bound."
    )
    take_turns: bool | None = Field(
        None, description="The engine sleeps while the trainer works. Null: in lockstep on one GPU."
    )

    @field_validator("method", mode="before")
    @classmethod
    def _older_names(cls, given: Any) -> Any:
        name = given.lower() if isinstance(given, str) else given
        if name not in ("offline", "online"):
            return name
        log.warning(
            "sync.method '%s' is an older name of '%s'", name, new := "nccl" if name == "online" else "checkpoint"
        )
        return new

    @model_validator(mode="after")
    def _bound_fits_interval(self) -> Self:
        if "max_staleness" not in self.model_fields_set:
            vars(self)["max_staleness"] = self.interval - 1
        if self.max_staleness is not None and self.max_staleness < self.interval - 1:
            raise ValueError(
                f"max_staleness must be at least interval - 1 = {self.interval - 1}, or the steps between two syncs "
                "would have nothing to train on."
            )
        if self.take_turns and not self.lockstep:
            raise ValueError("take_turns needs lockstep. Remove max_staleness.")
        return self

    @property
    def lockstep(self) -> bool:
        """Whether the two sides take turns."""
        return self.max_staleness == self.interval - 1


class Config(Options):
    run_dir: Path = Field(description="The run's folder. If it holds a run, that run is resumed.")
    seed: NonNegativeInt = Field(0, description="Of all sampling.")
    max_restarts: NonNegativeInt = Field(3, description="How often `rollbook run` restarts each side after a crash.")
    operators: list[Component] = Field([], description="Run in order on each group.")
    monitors: list[Component] = Field([], description="tensorboard, wandb, swanlab, or your own.")
    model: ModelConfig
    tasks: TasksConfig = TasksConfig()
    explorer: ExplorerConfig = ExplorerConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    buffer: BufferConfig = BufferConfig()
    trainer: TrainerConfig = TrainerConfig()
    sync: SyncConfig = Field(default_factory=SyncConfig)
    launcher: LauncherConfig = LauncherConfig()

    @field_validator(
        "operators",
        "monitors",
        "tasks",
        "explorer",
        "evaluation",
        "buffer",
        "trainer",
        "sync",
        "launcher",
        mode="before",
    )
    @classmethod
    def _empty_section(cls, value: Any, info: Any) -> Any:
        return value if value is not None else [] if info.field_name in ("operators", "monitors") else {}

    @model_validator(mode="after")
    def _step_fits_capacity(self) -> Self:
        if self.buffer.capacity is not None and self.buffer.capacity < self.trainer.groups_per_step:
            raise ValueError("buffer.capacity must be at least trainer.groups_per_step, or no step could fill.")
        return self

    @model_validator(mode="after")
    def _sets_are_distinct(self) -> Self:
        if (self.tasks.path and self.tasks.sources) or (self.tasks.eval_path and self.evaluation.sets):
            raise ValueError(
                "tasks.sources takes the place of tasks.path, and evaluation.sets that of tasks.eval_path."
            )
        names = [EXPERT, *(each.name for each in (*self.train_sets(), *self.eval_sets()))]
        if len(set(names)) < len(names):
            raise ValueError(f"each set of tasks needs a name of its own, other than '{EXPERT}'.")
        return self

    @model_validator(mode="after")
    def _expert_data_fits(self) -> Self:
        if (expert := self.trainer.expert) is None:
            return self
        if self.purpose != "rollouts" or self.buffer.max_uses > 1:
            raise ValueError("trainer.expert goes with an algorithm that generates, and with buffer.max_uses at 1.")
        if expert.warmup_steps % self.sync.interval or not (expert.warmup_steps or expert.groups_per_step):
            raise ValueError(
                "trainer.expert needs groups_per_step, or warmup_steps that are a multiple of sync.interval."
            )
        return self

    @model_validator(mode="after")
    def _no_needless_reward(self) -> Self:
        if "reward" not in self.explorer.model_fields_set and not self._algorithm().needs_reward:
            vars(self)["explorer"] = self.explorer.model_copy(update={"reward": []})
        return self

    @model_validator(mode="after")
    def _decay_has_an_end(self) -> Self:
        """It is written down, so that raising `steps` cannot change the rates of steps that a resume redoes.

        Where `tasks.epochs` ends the run, the tasks must be counted first: see `cli.run_length.with_schedule_end`.
        """
        if self.trainer.schedule != "constant" and self.trainer.decay_steps is None:
            vars(self)["trainer"] = self.trainer.model_copy(update={"decay_steps": self.step_limit})
        return self

    @property
    def step_limit(self) -> int | None:
        """None: the run goes on until its tasks and its buffer are used up."""
        trainer = self.trainer
        if trainer.steps is not None:
            return trainer.steps
        if self.train_sets():
            return None if self.tasks.epochs else DEFAULT_STEPS
        # A buffer may grow, so a schedule cannot take its end from it.
        return None if trainer.schedule == "constant" else trainer.decay_steps or DEFAULT_STEPS

    @property
    def purpose(self) -> DataKind:
        purpose: DataKind = self._algorithm().purpose
        return purpose

    def sampling(self, evaluating: bool) -> dict[str, Any]:
        """Return `temperature`, `top_p` and `top_k`. An evaluation uses the explorer's where it sets none."""
        names = {"temperature", "top_p", "top_k"}
        overrides = self.evaluation.model_dump(include=names, exclude_none=True) if evaluating else {}
        return self.explorer.model_dump(include=names) | overrides

    def train_sets(self) -> list[TaskSet]:
        return self._sets("train", self.tasks.path, self.tasks.sources)

    def eval_sets(self) -> list[TaskSet]:
        return self._sets("eval", self.tasks.eval_path, self.evaluation.sets)

    def evaluator(self) -> ExplorerConfig:
        """The explorer's settings for held-out tasks. A named set's own reward still comes first."""
        reward = self.evaluation.reward
        return self.explorer if reward is None else self.explorer.model_copy(update={"reward": reward})

    def components(self) -> Iterator[tuple[str, Component]]:
        """The kind and the spec of every component that this config names."""
        for key, kind in COMPONENTS.items():
            section, _, name = key.rpartition(".")
            if kind not in ("workflow", "reward"):
                yield from (
                    (kind, spec)
                    for spec in ([getattr(getattr(self, section), name)] if section else getattr(self, name))
                )
        evaluator = self.evaluator()
        for explorer in (
            *(self.explorer, *map(self.explorer.for_set, self.tasks.sources)),
            *(evaluator, *map(evaluator.for_set, self.evaluation.sets)),
        ):
            yield "workflow", explorer.workflow
            yield from (("reward", spec) for spec, _ in explorer.rewards())

    def _sets(self, name: str, path: Any, listed: Sequence[NamedSet]) -> list[TaskSet]:
        """A set has the column names under `tasks`, unless it has its own."""
        columns = self.tasks.model_dump(include={*TaskColumns.model_fields}, exclude_defaults=True)
        sets = [TaskSet(name=name, path=path)] if path else listed
        return [TaskSet(**columns | each.model_dump(exclude_defaults=True)) for each in sets]

    def _algorithm(self) -> Any:
        target, _ = plugins.check("algorithm", self.trainer.algorithm)
        if not hasattr(target, "purpose"):
            raise ValueError("trainer.algorithm must be a subclass of rollbook.trainer.algorithms.Algorithm.")
        return target
