"""Every config key, with its default and its limits. docs/config.md is generated from these models."""

import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    ValidationError,
    field_validator,
    model_serializer,
    model_validator,
)

from rollbook import plugins
from rollbook.buffer.storages import SCHEMES, scheme_of
from rollbook.errors import ConfigError
from rollbook.experience import EXPERT
from rollbook.plugins import Options

log = logging.getLogger(__name__)

DEFAULT_STEPS = 100
AGENT_CONCURRENCY = 16  # Each episode of the `agent` workflow is a process, often of several hundred megabytes.

# The keys that name components, and the kind of component that each one names.
COMPONENTS = {
    "model.policy": "policy",
    "tasks.sampler": "sampler",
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


def _reject_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}.")
    return value


def _require_path_or_component(value: object) -> object:
    if not isinstance(value, str | Path | dict):
        raise ValueError(f"expected a file's path or {{name: ..., option: value}}, not {value!r:.60}.")
    return value


DataKind = Literal["rollouts", "sft", "preference"]  # what the rows of `tasks.path` are used for
Component = Any  # A name or {name: ..., option: value}. `plugins` checks it, with better errors than pydantic's.
NonNegativeInt = Annotated[int, BeforeValidator(_reject_boolean), Field(ge=0, lt=2**31)]
PositiveInt = Annotated[NonNegativeInt, Field(ge=1)]
Float = Annotated[float, BeforeValidator(_reject_boolean)]
Seconds = Annotated[Float, Field(gt=0, le=1e7)]
Device = Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")]
DataSource = Annotated[Path | dict[str, Any], BeforeValidator(_require_path_or_component)]


class LoraConfig(Options):
    rank: PositiveInt = Field(16, description="Rank of each LoRA adapter.")
    alpha: Float = Field(32.0, gt=0, description="LoRA scaling. An adapter's output is multiplied by `alpha / rank`.")
    targets: str | list[str] = Field("all-linear", description="Modules to adapt, as in PEFT's `target_modules`.")
    merge: bool = Field(True, description="Save merged weights in `model/`, and the adapter in `model/adapter/`.")


class ModelConfig(Options):
    path: str | None = Field(
        None,
        min_length=1,
        description="Hugging Face model name, or the folder of a model, a run, a checkpoint or a LoRA adapter. "
        "Only game policies can omit it.",
    )
    policy: Component = Field("language", description="Kind of model to train: `language`, `game` or your own.")
    max_model_len: PositiveInt | None = Field(
        None, description="Maximum tokens in a prompt and its response together. Defaults to the model's own limit."
    )
    max_prompt_tokens: PositiveInt | None = Field(
        None, description="Maximum tokens in a prompt. A longer prompt ends its episode, which is marked as truncated."
    )
    max_response_tokens: PositiveInt = Field(512, description="Maximum tokens in one response.")
    chat_template: str | None = Field(
        None, description="Chat template to use instead of the tokenizer's, as Jinja text or the path of a file."
    )
    chat_template_kwargs: dict[str, Any] = Field(
        {}, description="Variables for the chat template, such as `enable_thinking: false` or `reasoning_effort: low`."
    )
    trust_remote_code: bool = Field(False, description="Run the Python code that comes with the model's files.")
    dtype: Literal["auto", "float32", "bfloat16"] = Field(
        "auto", description="Precision of compute and of the saved model. `auto` is bfloat16 on CUDA, else float32."
    )
    lora: LoraConfig | None = Field(None, description="Train only LoRA adapters. Set it to `{}` to use the defaults.")

    @model_validator(mode="after")
    def _check_settings_fit_policy(self) -> Self:
        if self.path is None and plugins.split("policy", self.policy)[0] == "language":
            raise ValueError("'model.path' is required.")
        if (self.lora or self.dtype == "bfloat16") and plugins.split("policy", self.policy)[0] == "game":
            raise ValueError("lora and dtype are for language models.")
        return self


class ExampleColumns(Options):
    prompt_key: str | None = Field(None, description="Column that holds the prompt. Common names are detected.")
    prompt_template: str | None = Field(
        None, description="Text that builds the prompt from several columns, each named in braces, as in `{question}`."
    )
    response_key: str | None = Field(None, description="Column that holds the target response, for SFT.")


class Columns(ExampleColumns):
    answer_key: str | None = Field(None, description="Column that holds the answer. `a.b` selects a nested field.")
    chosen_key: str | None = Field(None, description="Column that holds the preferred response, for DPO.")
    rejected_key: str | None = Field(None, description="Column that holds the rejected response, for DPO.")


class TaskColumns(Columns):
    workflow_key: str | Literal[False] | None = Field(
        None,
        description="Column that selects each row's workflow. Set it to allow `file.py:function` values; otherwise "
        "the column `workflow` is read, and only built-in names are accepted. `false` ignores that column.",
    )


class NamedSet(TaskColumns):
    """One dataset of tasks or examples, under the name that its ids and metrics carry."""

    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")
    path: DataSource
    workflow: Component = None  # defaults to explorer.workflow
    reward: Component = None  # defaults to explorer.reward


class TaskSet(NamedSet):
    weight: Float = Field(1.0, gt=0)  # its relative share of the training tasks


class TasksConfig(TaskColumns):
    path: DataSource | None = Field(
        None,
        description="Training tasks: a file, a Hugging Face dataset's name or folder, or a `{name: ...}` source. "
        "Without any tasks, the trainer trains on what is in the buffer and then stops.",
    )
    eval_path: DataSource | None = Field(None, description="Held-out tasks, evaluated before and after training.")
    sources: list[TaskSet] = Field([], description="Several named and weighted datasets, instead of `tasks.path`.")
    shuffle: bool = Field(False, description="Shuffle the rows in each epoch. The order depends on `seed`.")
    sampler: Component = Field(
        None, description="Chooses each task by the earlier rewards: `curriculum` or your own. By default, in order."
    )
    candidates: PositiveInt = Field(8, le=1024, description="Number of rows that `tasks.sampler` compares in a draw.")
    epochs: PositiveInt | None = Field(
        None, description="Number of passes over the tasks. The run trains on all unless `trainer.steps` ends it first."
    )


class RewardOptions(Options):
    """The options that every reward accepts in addition to its own."""

    weight: Float = 1.0
    part: str | None = None  # its key in info["rewards"]; defaults to the reward's name
    batch: bool | None = None  # whether one call scores a whole group; defaults to the reward's `batch` attribute
    workers: NonNegativeInt = Field(0, le=256)  # the number of separate processes that run it


class ExplorerConfig(Options):
    engine: Component = Field("torch", description="Inference engine that generates responses: `torch` or `vllm`.")
    workflow: Component = Field("single_turn", description="Workflow that runs each episode.")
    reward: Component = Field("math", description="Reward that scores a finished episode, or a list of rewards to sum.")
    group_size: PositiveInt = Field(8, le=4096, description="Number of episodes sampled for each task.")
    temperature: Float = Field(1.0, ge=0, description="Sampling temperature. 0 means greedy decoding.")
    top_p: Float = Field(1.0, gt=0, le=1, description="Probability mass kept by top-p sampling. 1 disables it.")
    top_k: NonNegativeInt = Field(0, description="Number of tokens kept by top-k sampling. 0 disables it.")
    stop: list[Annotated[str, Field(min_length=1)]] = Field(
        [], description="Strings that end a response. The response keeps the one that ended it."
    )
    truncated_reward: Float | None = Field(
        None,
        description="Reward for a truncated episode. If it is null, such an episode is not trained on, "
        "and evaluation counts it as the lowest reward.",
    )
    drop_old_turns: bool = Field(
        False, description="When the context is full, drop the oldest turns instead of ending the episode."
    )
    shared_loop: bool = Field(
        False, description="Run all episodes of a custom workflow on one event loop, instead of one loop per episode."
    )
    concurrency: PositiveInt = Field(
        256, description="Maximum number of episodes that one explorer runs at once. With `agent`, it defaults to 16."
    )
    timeout: Seconds = Field(3600.0, description="Time limit in seconds for one workflow attempt or operator call.")
    reward_timeout: Seconds = Field(
        60.0, description="Time limit in seconds for one reward attempt. `llm_judge` uses its own `timeout` instead."
    )
    retries: NonNegativeInt = Field(2, description="Number of times that a failed workflow or reward is retried.")
    max_failed_tasks: PositiveInt = Field(10, description="The run stops when this many tasks in a row fail.")
    device: Device = Field("auto", description="Device for generation: `auto`, `cpu`, `cuda` or `cuda:N`.")

    def for_set(self, task_set: NamedSet) -> Self:
        """Return these settings with the dataset's own workflow and reward, where it has them."""
        components = {"workflow": task_set.workflow, "reward": task_set.reward}
        return self.model_copy(update={key: spec for key, spec in components.items() if spec is not None})

    def engine_gpus(self) -> int:
        """Return the number of consecutive GPUs over which one explorer's engine is spread."""
        name, options = plugins.split("engine", self.engine)
        if name != "vllm":
            return 1
        sizes = options.get("arguments", {}) | options
        return math.prod(int(sizes.get(f"{kind}_parallel_size", 1)) for kind in ("tensor", "pipeline", "data"))

    def rewards(self) -> list[tuple[Component, RewardOptions]]:
        """Split each configured reward into its own spec and the options that all rewards share."""
        rewards = []
        for spec in self.reward if isinstance(self.reward, list) else [self.reward]:
            name, options = plugins.split("reward", spec)
            shared = {key: options.pop(key) for key in RewardOptions.model_fields if key in options}
            if name == "trl" and "function" in options:
                label = plugins.label("function", options["function"])
            else:
                label = plugins.label("reward", name)
            try:
                rewards.append(({"name": name, **options}, RewardOptions(**{"part": label} | shared)))
            except ValidationError as error:
                raise ConfigError(f"The reward {label}: {plugins.explain(error, RewardOptions)}") from error
        if len({reward_options.part for _, reward_options in rewards}) < len(rewards):
            raise ConfigError("Two entries of explorer.reward share one name. Tell them apart with `part: some_name`.")
        return rewards


class EvaluationConfig(Options):
    every: PositiveInt | None = Field(
        None, description="Number of steps between evaluations. By default, only the start and the end are evaluated."
    )
    samples: PositiveInt = Field(1, le=4096, description="Number of episodes sampled for each held-out task.")
    temperature: Float | None = Field(
        None, ge=0, description="Sampling temperature for evaluation. Defaults to `explorer.temperature`."
    )
    top_p: Float | None = Field(None, gt=0, le=1, description="Top-p for evaluation. Defaults to `explorer.top_p`.")
    top_k: NonNegativeInt | None = Field(None, description="Top-k for evaluation. Defaults to `explorer.top_k`.")
    max_response_tokens: PositiveInt | None = Field(
        None, description="Maximum tokens in a response during evaluation. Defaults to `model.max_response_tokens`."
    )
    reward: Component = Field(None, description="Reward for held-out tasks. Defaults to `explorer.reward`.")
    pass_reward: Float = Field(1.0, description="Minimum reward that counts as a pass in pass@k.")
    sets: list[NamedSet] = Field([], description="Several named held-out datasets, instead of `tasks.eval_path`.")
    best_metric: str | None = Field(
        None,
        min_length=1,
        description="Evaluation metric that chooses the best checkpoint, which is then kept, such as `eval/reward`.",
    )
    greater_is_better: bool | None = Field(
        None, description="Whether a higher `best_metric` is better. By default it is, unless the metric is a loss."
    )
    patience: PositiveInt | None = Field(
        None, description="Stop training after this many evaluations in a row without a better `best_metric`."
    )

    def is_due(self, version: int, evaluated: int | None, final: bool) -> bool:
        """Whether to evaluate the weights of `version`. `evaluated` is the last version that was evaluated."""
        if evaluated is not None and evaluated >= version:
            return False
        return version == 0 or final or bool(self.every and version // self.every > (evaluated or 0) // self.every)


class BufferConfig(Options):
    storage: Component = Field(
        "sql", description="Storage backend: `sql`, `file` or `queue`. By default, the scheme of `buffer.url` decides."
    )
    url: str | None = Field(None, description="URL of the buffer. By default, the buffer is stored in `run_dir`.")
    strategy: Component = Field(
        "fifo", description="Order in which groups are trained on: `fifo`, `random`, `lru`, `lfu` or `priority`."
    )
    max_uses: PositiveInt = Field(1, description="Maximum number of steps that may train on the same group.")
    where: str | None = Field(None, description="SQL condition. A group trains only if one of its records meets it.")
    capacity: PositiveInt | None = Field(
        None, description="Maximum number of groups that wait for their first use. Explorers pause at this limit."
    )
    keep_steps: NonNegativeInt | None = Field(
        None, description="Delete a group this many steps after it is dropped or last used. By default, all are kept."
    )
    max_dropped_groups: PositiveInt = Field(
        200, description="The run stops when this many groups in a row cannot be trained on."
    )
    max_outdated_groups: NonNegativeInt | None = Field(
        None,
        description="A change of settings is refused if it would drop more waiting groups than this. Defaults to "
        "`trainer.groups_per_step * (sync.max_staleness + buffer.max_uses)`, with a null staleness counted as 0.",
    )

    @model_validator(mode="before")
    @classmethod
    def _infer_storage_from_url(cls, values: object) -> object:
        if not isinstance(values, dict) or not isinstance(values.get("url"), str):
            return values
        implied = SCHEMES.get(scheme_of(values["url"]))
        name, _ = plugins.split("storage", values.get("storage", implied or "sql"))
        if name in SCHEMES.values() and name != implied:
            schemes = " or ".join(f"{scheme}://" for scheme, storage in SCHEMES.items() if storage == name)
            raise ValueError(f"with storage '{name}', url must start with {schemes}.")
        return {"storage": name} | values


class ExpertConfig(ExampleColumns):
    path: DataSource = Field(description="Conversations to imitate, as a file or a `{name: ...}` source.")
    warmup_steps: NonNegativeInt = Field(0, description="Number of SFT-only steps at the start of the run.")
    groups_per_step: NonNegativeInt = Field(0, description="Number of examples added to each batch after the warm-up.")
    weight: Float = Field(1.0, ge=0, description="Weight of the examples' SFT loss in batches that also hold rollouts.")

    def as_set(self) -> TaskSet:
        return TaskSet(name=EXPERT, **self.model_dump(include={"path", *ExampleColumns.model_fields}))


class TrainerConfig(Options):
    algorithm: Component = Field("grpo", description="Training algorithm, which defines the advantages and the loss.")
    steps: PositiveInt | None = Field(
        None,
        description="Number of training steps. Raise it to continue a finished run. By default, a run lasts for "
        "`tasks.epochs` if that is set, until the buffer is used up if there are no tasks, and else for 100 steps.",
    )
    groups_per_step: PositiveInt = Field(4, description="Number of groups in each step's batch.")
    mini_batches: PositiveInt = Field(
        1, description="Number of mini-batches that a batch's groups are split into. Each is one optimizer update."
    )
    epochs: PositiveInt = Field(1, le=1000, description="Number of passes over each step's batch.")
    learning_rate: Float = Field(1e-6, ge=0, description="Peak learning rate of the AdamW optimizer.")
    warmup_steps: NonNegativeInt = Field(0, description="Number of steps over which the learning rate rises linearly.")
    schedule: Literal["constant", "linear", "cosine"] = Field(
        "constant", description="Learning rate schedule after the warm-up: `constant`, `linear` or `cosine`."
    )
    decay_steps: PositiveInt | None = Field(
        None, description="Step after which a decaying learning rate reaches 0. Defaults to the run's last step."
    )
    weight_decay: Float = Field(0.0, ge=0, description="Weight decay of the AdamW optimizer.")
    max_grad_norm: Float = Field(1.0, gt=0, description="Gradients are clipped to this norm.")
    router_loss_coef: Float = Field(
        0.0, ge=0, description="Weight of the load-balancing loss of a mixture-of-experts model. 0 disables it."
    )
    max_logprob_gap: Float | None = Field(
        None,
        gt=0,
        description="The run stops when the engine's and the trainer's logprobs of on-policy tokens differ by more "
        "than this on average. Defaults to 0.01 in float32, and otherwise to 0.15.",
    )
    max_zero_advantage_steps: PositiveInt = Field(
        25, description="The run stops after this many steps in a row in which every advantage is 0."
    )
    micro_batch_tokens: PositiveInt | None = Field(
        None,
        description="Maximum tokens in a micro-batch. It affects memory use, but not the result. "
        "Defaults to what fits in GPU memory, or to 2048 without a GPU.",
    )
    gradient_checkpointing: bool | None = Field(
        None, description="Recompute activations to save memory. By default, it is on when GPU memory requires it."
    )
    offload_optimizer: bool | None = Field(
        None, description="Keep AdamW's moments in CPU memory. By default, it is on when they do not fit on the GPU."
    )
    expert: ExpertConfig | None = Field(None, description="Expert examples, for an SFT warm-up or to mix into batches.")
    save_every: PositiveInt = Field(50, description="Number of steps between checkpoints.")
    keep_checkpoints: PositiveInt = Field(2, description="Number of checkpoints to keep. Older ones are deleted.")
    device: Device = Field("auto", description="Device for training: `auto`, `cpu`, `cuda` or `cuda:N`.")


class SyncConfig(Options):
    method: Literal["auto", "checkpoint", "nccl", "cuda_ipc"] = Field(
        "auto",
        description="How new weights reach the explorers: `checkpoint`, `nccl` or `cuda_ipc`. "
        "`auto` is `cuda_ipc` on a shared GPU, and otherwise `checkpoint`.",
    )
    host: str | None = Field(
        None, min_length=1, description="Address that the trainer listens on for `nccl`. Defaults to that of rank 0."
    )
    interval: PositiveInt = Field(1, description="The trainer publishes its weights every this many steps.")
    max_staleness: NonNegativeInt | None = Field(
        0,
        description="Maximum number of steps by which a group's weights may lag the trainer's, measured as "
        "`step - 1 - policy_version`. Defaults to `interval - 1`, which is lockstep. `null` removes the limit, "
        "and is the default under `rollbook serve`.",
    )
    take_turns: bool | None = Field(
        None,
        description="Colocate the workers: the engine sleeps while the trainer works. "
        "By default, it is on when they share one GPU in lockstep or under `rollbook serve`.",
    )

    @field_validator("method", mode="before")
    @classmethod
    def _accept_older_names(cls, method: object) -> object:
        name = method.lower() if isinstance(method, str) else method
        if name not in ("offline", "online"):
            return name
        new_name = "nccl" if name == "online" else "checkpoint"
        log.warning("sync.method '%s' is an older name of '%s'.", name, new_name)
        return new_name

    @model_validator(mode="after")
    def _check_staleness_fits_interval(self) -> Self:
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
        """Whether generation and training alternate, and never overlap."""
        return self.max_staleness == self.interval - 1


class Resources(Options):
    cpus: Float = Field(
        1.0,
        ge=0,
        description="CPU cores, and so threads, per process. Without Ray, by default the cores are divided.",
    )
    gpus: Float = Field(
        0.0, ge=0, description="GPUs reserved per process. Ray accepts fractions. Without Ray, 0 shares the GPUs."
    )

    @property
    def threads(self) -> int | None:
        """The threads of a process without Ray. If `cpus` is not set, the machine's cores are divided instead."""
        return max(1, int(self.cpus)) if "cpus" in self.model_fields_set else None

    @model_serializer(mode="wrap")
    def _leave_out_unset_cpus(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in serialize(self).items() if key != "cpus" or self.threads}

    @model_validator(mode="after")
    def _check_counts_are_whole(self) -> Self:
        if any(count > 1 and count % 1 for count in (self.cpus, self.gpus)):
            raise ValueError("cpus and gpus must be whole numbers, or less than 1.")
        return self


class LauncherConfig(Options):
    name: Literal["local", "ray"] = Field(
        "local", description="Where the workers run: `local` for processes on this machine, or `ray` for Ray actors."
    )
    address: str | None = Field(
        None, min_length=1, description="Address of a running Ray cluster, or `auto`. By default, Ray is started here."
    )
    explorers: PositiveInt = Field(1, le=4096, description="Number of explorers. Each has its own engine.")
    ranks: PositiveInt = Field(1, le=4096, description="Number of processes that the trainer is sharded over.")
    explorer: Resources = Resources()
    trainer: Resources = Resources()
    judge: Resources = Resources()  # for each worker process of a reward

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_name(cls, values: object) -> object:
        if isinstance(values, str):
            return {"name": values.lower()}
        if isinstance(values, dict) and isinstance(values.get("name"), str):
            return values | {"name": values["name"].lower()}
        return values

    @model_validator(mode="after")
    def _check_settings_fit_backend(self) -> Self:
        if self.name == "local" and (self.address or (self.judge.cpus, self.judge.gpus) != (1, 0)):
            raise ValueError("address and judge need `name: ray`.")
        if self.name == "local" and (self.explorer.gpus % 1 or self.trainer.gpus % 1):
            raise ValueError("without Ray, gpus must be whole numbers. With 0, the workers share this machine's GPUs.")
        if self.trainer.gpus > 1:
            raise ValueError("trainer.gpus is per rank, and a rank uses at most one GPU. Raise `ranks` instead.")
        return self


class ServeConfig(Options):
    enabled: bool = Field(
        False, description="Take episodes from agents that call the server, not from tasks. `rollbook serve` sets it."
    )
    host: str = Field("127.0.0.1", min_length=1, description="Address that `rollbook serve` listens on.")
    port: NonNegativeInt = Field(8000, le=65535, description="Port that it listens on. 0 picks a free one.")
    api_key_env: str | None = Field(
        None, min_length=1, description="Environment variable that holds the server's key. Required off loopback."
    )
    episode_timeout: Seconds = Field(
        86400.0, description="Seconds after its last call at which an episode with no reward is dropped as `no_reward`."
    )


class Config(Options):
    run_dir: Path = Field(description="Folder for the run's outputs. If it already holds a run, that run is resumed.")
    seed: NonNegativeInt = Field(0, description="Random seed for generation, shuffling and new weights.")
    max_restarts: NonNegativeInt = Field(3, description="Number of times that a crashed worker is restarted.")
    operators: list[Component] = Field([], description="Operators that filter or change each group, applied in order.")
    monitors: list[Component] = Field([], description="Metric loggers: `tensorboard`, `wandb`, `swanlab` or your own.")
    model: ModelConfig
    tasks: TasksConfig = TasksConfig()
    explorer: ExplorerConfig = ExplorerConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    buffer: BufferConfig = BufferConfig()
    trainer: TrainerConfig = TrainerConfig()
    sync: SyncConfig = Field(default_factory=SyncConfig)
    launcher: LauncherConfig = LauncherConfig()
    serve: ServeConfig = ServeConfig()

    @field_validator("operators", "monitors", mode="before")
    @classmethod
    def _accept_null_list(cls, value: object) -> object:
        return [] if value is None else value

    @field_validator("tasks", "explorer", "evaluation", "buffer", "trainer", "sync", "launcher", "serve", mode="before")
    @classmethod
    def _accept_null_section(cls, value: object) -> object:
        return {} if value is None else value

    @model_validator(mode="after")
    def _check_batch_fits_capacity(self) -> Self:
        if self.buffer.capacity is not None and self.buffer.capacity < self.trainer.groups_per_step:
            raise ValueError("buffer.capacity must be at least trainer.groups_per_step, or no batch could be filled.")
        return self

    @model_validator(mode="after")
    def _check_datasets_are_distinct(self) -> Self:
        if (self.tasks.path and self.tasks.sources) or (self.tasks.eval_path and self.evaluation.sets):
            raise ValueError("Set only one of tasks.path and tasks.sources, or of tasks.eval_path and evaluation.sets.")
        names = [EXPERT] + [task_set.name for task_set in self.train_sets() + self.eval_sets()]
        if len(set(names)) < len(names):
            raise ValueError(f"Each set of tasks needs a name of its own, other than '{EXPERT}'.")
        return self

    @model_validator(mode="after")
    def _check_expert_data(self) -> Self:
        if (expert := self.trainer.expert) is None:
            return self
        if self.purpose != "rollouts" or self.buffer.max_uses > 1:
            raise ValueError("trainer.expert needs an algorithm that trains on rollouts, and buffer.max_uses at 1.")
        if expert.warmup_steps % self.sync.interval or not (expert.warmup_steps or expert.groups_per_step):
            raise ValueError(
                "trainer.expert needs groups_per_step, or warmup_steps that are a multiple of sync.interval."
            )
        return self

    @model_validator(mode="after")
    def _check_sampler_has_rewards(self) -> Self:
        if self.tasks.sampler is not None and self.purpose != "rollouts":
            raise ValueError("tasks.sampler chooses tasks by their rewards, so it needs an algorithm with rollouts.")
        return self

    @model_validator(mode="after")
    def _drop_unused_default_reward(self) -> Self:
        if "reward" not in self.explorer.model_fields_set and not self._algorithm_class().needs_reward:
            vars(self)["explorer"] = self.explorer.model_copy(update={"reward": []})
        return self

    @model_validator(mode="after")
    def _limit_agent_processes(self) -> Self:
        specs = [self.explorer.workflow, *(task_set.workflow for task_set in self.train_sets() + self.eval_sets())]
        launches_agents = any(plugins.split("workflow", spec)[0] == "agent" for spec in specs if spec is not None)
        if launches_agents and "concurrency" not in self.explorer.model_fields_set and not self.serve.enabled:
            vars(self)["explorer"] = self.explorer.model_copy(update={"concurrency": AGENT_CONCURRENCY})
        return self

    @model_validator(mode="after")
    def _fit_sync_to_serving(self) -> Self:
        if self.serve.enabled and "max_staleness" not in self.sync.model_fields_set:
            vars(self)["sync"] = self.sync.model_copy(update={"max_staleness": None})
        if self.sync.take_turns and not (self.sync.lockstep or self.serve.enabled):
            raise ValueError("sync.take_turns needs lockstep. Remove sync.max_staleness.")
        return self

    @model_validator(mode="after")
    def _fix_decay_steps(self) -> Self:
        """Store the end of the decay, so that raising `steps` cannot change the learning rate of steps that are redone.

        If `tasks.epochs` ends the run, the tasks must be counted first: see `launcher.run_length.with_schedule_end`.
        """
        if self.trainer.schedule != "constant" and self.trainer.decay_steps is None:
            vars(self)["trainer"] = self.trainer.model_copy(update={"decay_steps": self.step_limit})
        return self

    @property
    def step_limit(self) -> int | None:
        """The run's last step, or None if the run continues until its tasks and its buffer are used up."""
        trainer = self.trainer
        if trainer.steps is not None:
            return trainer.steps
        if self.train_sets():
            return None if self.tasks.epochs else DEFAULT_STEPS
        # A buffer may grow, so its size cannot set the end of a learning rate schedule.
        return None if trainer.schedule == "constant" else trainer.decay_steps or DEFAULT_STEPS

    @property
    def purpose(self) -> DataKind:
        """The kind of data that the algorithm trains on."""
        purpose: DataKind = self._algorithm_class().purpose
        return purpose

    def sampling(self, evaluating: bool) -> dict[str, Any]:
        """Return `temperature`, `top_p` and `top_k`. Evaluation uses the explorer's values unless it sets its own."""
        names = {"temperature", "top_p", "top_k"}
        overrides = self.evaluation.model_dump(include=names, exclude_none=True) if evaluating else {}
        return self.explorer.model_dump(include=names) | overrides

    def train_sets(self) -> list[TaskSet]:
        return [] if self.serve.enabled else self._task_sets("train", self.tasks.path, self.tasks.sources)

    def eval_sets(self) -> list[TaskSet]:
        return self._task_sets("eval", self.tasks.eval_path, self.evaluation.sets)

    def evaluator(self) -> ExplorerConfig:
        """Return the explorer's settings for held-out tasks. A dataset's own reward still overrides the one here."""
        reward = self.evaluation.reward
        return self.explorer if reward is None else self.explorer.model_copy(update={"reward": reward})

    def components(self) -> Iterator[tuple[str, Component]]:
        """Yield the kind and the spec of every component that this config names."""
        for key, kind in COMPONENTS.items():
            section, _, name = key.rpartition(".")
            if not section:
                yield from ((kind, spec) for spec in getattr(self, name))
            elif kind not in ("workflow", "reward"):  # Each dataset may have its own, so these follow below.
                spec = getattr(getattr(self, section), name)
                if spec is not None or kind != "sampler":  # Only the sampler is optional.
                    yield kind, spec
        for defaults, task_sets in ((self.explorer, self.tasks.sources), (self.evaluator(), self.evaluation.sets)):
            for explorer in (defaults, *map(defaults.for_set, task_sets)):
                yield "workflow", explorer.workflow
                yield from (("reward", spec) for spec, _ in explorer.rewards())

    def _task_sets(self, name: str, path: DataSource | None, named_sets: Sequence[NamedSet]) -> list[TaskSet]:
        """List the datasets. Each one inherits the column names under `tasks`, unless it sets its own."""
        columns = self.tasks.model_dump(include={*TaskColumns.model_fields}, exclude_defaults=True)
        task_sets = [TaskSet(name=name, path=path)] if path else named_sets
        merged = []
        for task_set in task_sets:
            has_prompt = task_set.prompt_key or task_set.prompt_template  # Either key replaces both inherited ones.
            inherited = columns | {"prompt_key": None, "prompt_template": None} if has_prompt else columns
            merged.append(TaskSet(**inherited | task_set.model_dump(exclude_defaults=True)))
        return merged

    def _algorithm_class(self) -> Any:
        algorithm_class, _ = plugins.check("algorithm", self.trainer.algorithm)
        if not hasattr(algorithm_class, "purpose"):
            raise ValueError("trainer.algorithm must be a subclass of rollbook.trainer.algorithms.Algorithm.")
        return algorithm_class
