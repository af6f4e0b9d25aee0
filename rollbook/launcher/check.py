"""`rollbook check`: shows what a config would train on, and whether it fits, without loading the model's weights."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

import jinja2
import numpy as np

from rollbook import plugins
from rollbook.config import Config
from rollbook.data import sft
from rollbook.data.dataset import WORKFLOWS_WITH_PROMPT, TaskDataset
from rollbook.data.task_sampler import DatasetLoader, read_datasets_for
from rollbook.errors import ConfigError
from rollbook.experience import Experience, Task
from rollbook.explorer import token_history
from rollbook.explorer.workflows.one_turn import initial_messages
from rollbook.explorer.workflows.tool_agent import ToolAgent, check_tool_template, has_tool_server, tool_schemas
from rollbook.launcher import starting_model
from rollbook.policy import devices, pretrained
from rollbook.policy.architecture import path_of
from rollbook.policy.devices import gigabytes
from rollbook.policy.loader import choose_device, compute_dtype
from rollbook.policy.messages import Tools
from rollbook.policy.tokenizer import ChatTokenizer, abridge
from rollbook.policy.vision import media_io
from rollbook.trainer import memory

MAX_ROWS = 1000  # A larger dataset is sampled at even intervals.


def check(config: Config) -> Iterator[str]:
    """Yield the lines of the report. Whatever would stop the run from starting raises ConfigError."""
    if plugins.split("policy", config.model.policy)[0] != "language":
        raise ConfigError("`rollbook check` is for language models, and model.policy names another kind of policy.")
    with starting_model.temporary(config) as loadable_config:
        yield from _report_lines(loadable_config)


def _report_lines(config: Config) -> Iterator[str]:
    run_datasets = read_datasets_for("explorer", config, DatasetLoader()) or ()
    datasets = [(dataset, config.purpose == "rollouts") for dataset in run_datasets]
    if config.trainer.expert:
        datasets.append((TaskDataset(config.trainer.expert.as_set(), "sft"), False))
    tokenizer, max_tokens = pretrained.load_tokenizer(config.model)
    for dataset, holds_tasks in datasets:
        yield dataset.report
        if holds_tasks:
            yield from _task_lines(config, dataset, tokenizer, max_tokens)
        else:
            yield from _example_lines(dataset, tokenizer, max_tokens)
        yield ""

    stop_tokens = [f"{tokenizer.decode([eos_id])} ({eos_id})" for eos_id in sorted(tokenizer.eos_ids)]
    stop_strings = list(map(repr, config.explorer.stop)) if config.purpose == "rollouts" else []
    yield f"Stop tokens: {', '.join(stop_tokens + stop_strings) or 'none'}"
    tool_syntax = tokenizer.template.tool_syntax
    yield f"Tool syntax: {tool_syntax.name if tool_syntax else 'none that Rollbook can parse'}"
    yield from _model_lines(config, tokenizer)


def _example_lines(dataset: TaskDataset, tokenizer: ChatTokenizer, max_tokens: int) -> Iterator[str]:
    sft.check_template(dataset, tokenizer, max_tokens)
    outcomes: Counter[str] = Counter()
    for task in _sample(dataset):
        example = sft.tokenize_example(task, task.id, tokenizer, max_tokens)
        endings = {record.finish_reason for record in example.experiences}
        if sft.is_trainable(example):
            if not outcomes["fit"]:
                yield f"The example {task.id}, with the trained tokens between ⟦ and ⟧:"
                yield "\n--- next record ---\n".join(_marked(tokenizer, record) for record in example.experiences)
            outcomes["fit"] += 1
        elif "error" in endings:
            outcomes["cannot be rendered"] += 1
        else:
            outcomes["too long" if "length" in endings else "with nothing to train"] += 1
    yield _fit_line(outcomes, len(dataset), max_tokens)


def _task_lines(config: Config, dataset: TaskDataset, tokenizer: ChatTokenizer, max_tokens: int) -> Iterator[str]:
    spec = dataset.settings.workflow or config.explorer.workflow
    name, options = plugins.split("workflow", spec)
    if name not in WORKFLOWS_WITH_PROMPT:
        yield f"The workflow {plugins.label('workflow', spec)} builds its prompts. Only the tasks' are checked."
        options = {}
    agent_tools: Tools = ()
    if name == "tool_agent":
        agent: ToolAgent = plugins.build("workflow", spec)
        check_tool_template(agent, tokenizer)
        agent_tools = tool_schemas(agent)
        if has_tool_server(agent):
            yield "No MCP server is started, so the prompts below lack its tools, and are shorter than the run's."
    limit = min(config.model.max_prompt_tokens or max_tokens, max_tokens - 1)
    outcomes: Counter[str] = Counter()
    for task in _sample(dataset):
        if task.prompt is None:
            continue
        tools = agent_tools or task.tools
        if task.tools and not agent_tools:  # The agent's tools were checked above.
            tokenizer.check_tools(task.tools)
        try:
            messages = map(media_io.load_media, initial_messages(options.get("system_prompt"), task.prompt))
            prompt = token_history.build(tokenizer, list(messages), tools, None, limit)
        except (jinja2.TemplateError, ValueError, OSError) as error:
            outcomes[f"cannot be rendered ({error})"] += 1
            continue
        if not (outcomes["fit"] or outcomes["too long"]):
            yield f"The prompt of {task.id}, with the trained tokens between ⟦ and ⟧:"
            yield f"{abridge(prompt.text)}⟦the sampled response⟧"
        outcomes["fit" if prompt.length <= limit else "too long"] += 1
    yield _fit_line(outcomes, len(dataset), limit) if outcomes.total() else "The rows have no prompts."


def _model_lines(config: Config, tokenizer: ChatTokenizer) -> Iterator[str]:
    model = pretrained.load_skeleton(config.model)
    device = choose_device(config.trainer.device)
    dtype = compute_dtype(config.model, device)
    share_prefixes = plugins.build("policy", config.model.policy).share_prefixes
    path = path_of(model, share_prefixes, with_images=tokenizer.processor is not None)
    yield f"Training path: {path}"
    if config.purpose == "rollouts":
        engine = plugins.label("engine", config.explorer.engine)
        yield f"Decoding path: {path if engine == 'torch' else f'the engine {engine}'}"

    footprint = memory.Footprint.of(model, dtype, memory.reference_parameters(config, model))
    yield (
        f"Memory on {device.type} in {str(dtype).removeprefix('torch.')}, before activations: the trainer needs "
        f"{gigabytes(footprint.weight_bytes + footprint.moment_bytes)}, of which "
        f"{gigabytes(footprint.moment_bytes)} is the optimizer's state for {footprint.trained:,} parameters."
    )
    if config.purpose == "rollouts":
        cache_bytes = 1000 * devices.kv_bytes_per_token(model.config.get_text_config(), dtype.itemsize)
        yield (
            f"An explorer needs {gigabytes(memory.count_parameters(model) * dtype.itemsize)} for weights, and "
            f"{cache_bytes / 1e6:.1f} MB of KV cache for every 1,000 tokens in flight."
        )
    if device.type == "cuda" and config.launcher.ranks == 1:
        budget = memory.budget_within(config, dtype, devices.total_bytes(device))
        yield f"The trainer gets {gigabytes(budget.available)} of the GPU's {gigabytes(budget.total)}."


def _sample(dataset: TaskDataset) -> Sequence[Task]:
    rows = np.linspace(0, len(dataset) - 1, min(len(dataset), MAX_ROWS)).round()
    return [dataset[int(row)] for row in rows]


def _marked(tokenizer: ChatTokenizer, record: Experience) -> str:
    pieces = []
    for is_trained, run in itertools.groupby(zip(record.tokens, record.action_mask, strict=True), lambda pair: pair[1]):
        text = tokenizer.decode([token for token, _ in run])
        pieces.append(f"⟦{text}⟧" if is_trained else text)
    return abridge("".join(pieces))


def _fit_line(outcomes: Counter[str], row_count: int, limit: int) -> str:
    checked, fit = outcomes.total(), outcomes["fit"]
    sampled = f", sampled from {row_count:,}" if row_count > MAX_ROWS else ""
    others = "".join(f"; {count:,} {outcome}" for outcome, count in outcomes.items() if outcome != "fit")
    return f"Rows that fit in {limit:,} tokens: {fit / checked:.1%} ({fit:,} of {checked:,}{sampled}{others})"
