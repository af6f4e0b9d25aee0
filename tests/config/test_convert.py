"""`rollbook init --from`, on configs that are written as each system's users write them."""

import re

import pytest

from rollbook import Task, plugins
from rollbook.cli.init import write_converted
from rollbook.config import load_config
from rollbook.config.foreign_keys import flatten
from rollbook.errors import ConfigError

VERL_SCRIPT = """#!/bin/bash
set -x  # It's a comment.
root=${DATA_ROOT:-$HOME/data}
prompt_length=$((1024 * 2))
if [ -n "$SMALL" ]; then
    rollouts=2
fi
ACTOR=(
    actor_rollout_ref.actor.use_kl_loss=True
    actor_rollout_ref.actor.ppo_mini_batch_size=16
)
touch ran_$(touch ran)
python3 -m verl.trainer.main_ppo "${ACTOR[@]}" \\
    algorithm.adv_estimator=grpo \\
    data.train_files="['$root/a/train.parquet', '$root/b/train.parquet']" \\
    data.val_files=$root/test.parquet \\
    data.train_batch_size=64 \\
    data.max_prompt_length=$prompt_length \\
    data.max_response_length=$((prompt_length / 4)) \\
    actor_rollout_ref.model.path=some/model \\
    actor_rollout_ref.rollout.n=$rollouts \\
    actor_rollout_ref.actor.fsdp_config.param_offload=True \\
    +custom_reward_function.reward_kwargs.bonus=2 custom_reward_function.path=score.py \\
    algorithm.use_kl_in_reward=True actor_rollout_ref.actor.tau_neg=1.1 \\
    trainer.logger='["console"]' $@
"""
TRINITY = """
project: p
algorithm: {algorithm_type: grpo, repeat_times: 4, policy_loss_fn_args: {clip_range_high: 0.28}}
model: {model_path: "${oc.env:NO_SUCH_VARIABLE,some/model}", max_model_len: 1000, max_response_tokens: 600}
buffer:
  batch_size: 8
  train_batch_size: 64
  explorer_input:
    default_workflow_type: math_workflow
    taskset: {name: t, path: some/data, subset_name: main, format: {prompt_key: q, response_key: a, system_prompt: Hi}}
    eval_tasksets:
      - {name: e, path: held.jsonl, repeat_times: 5, rollout_args: {top_p: 0.7}, format: {prompt_key: problem}}
synchronizer: {sync_interval: 2, sync_offset: 1}
explorer: {env_vars: {A: b}, auxiliary_models: [{api_key: hunter2}], rollout_model: {api_key: hunter2}}
"""
TRL_YAML = """
model_name_or_path: some/model
dataset_name: some/data
per_device_train_batch_size: 8
gradient_accumulation_steps: 2
steps_per_generation: 8
num_iterations: 2
max_steps: 80
warmup_steps: 16
beta: 0.04
mask_truncated_completions: true
reward_funcs: [score.short, unheard_of]
reward_weights: [0.5, 2]
"""
TRL_PYTHON = """
from trl import GRPOConfig, GRPOTrainer
open("ran", "w")
MODEL = "some/model"
data = load_dataset("some/data", split="train[:5%]")
arguments = GRPOConfig("out", loss_type="dr_grpo", scale_rewards="none", learning_rate=pick(), min_p=0.1)
GRPOTrainer(MODEL, reward_funcs=[mine], args=arguments, train_dataset=data, peft_config=LoraConfig(r=4)).train()
"""


@pytest.fixture
def converted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "score.py").write_text(
        "def compute_score(data_source, solution_str, ground_truth, extra_info, bonus):\n"
        "    return {'score': bonus * (solution_str == ground_truth), 'length': 99}\n"
        "def short(completions, **columns):\n"
        "    return [-len(completion) for completion in completions]\n"
    )

    def convert(name, text, *overrides):
        (tmp_path / name).write_bytes(text.encode())
        report = "\n".join(write_converted(tmp_path / "new", tmp_path / name))
        assert not list(tmp_path.glob("ran*"))
        return flatten(load_config(tmp_path / "new/config.yaml", overrides).model_dump(mode="json")), report

    return convert


def assert_has(settings, expected):
    assert {key: settings.get(key) for key in expected} == expected


@pytest.mark.parametrize("script", [VERL_SCRIPT, "\ufeff" + VERL_SCRIPT.replace("\n", "\r\n")], ids=["unix", "windows"])
def test_a_verl_script_keeps_its_values_and_verls_defaults(converted, script):
    settings, report = converted("run.sh", script)
    expected = {
        "model.max_prompt_tokens": 2048,
        "model.max_response_tokens": 512,
        "tasks.shuffle": True,
        "tasks.epochs": 30,
        "evaluation.temperature": 0,
        "explorer.truncated_reward": 0,
        "trainer.groups_per_step": 64,
        "trainer.mini_batches": 4,
        "trainer.weight_decay": 0.01,
        "trainer.algorithm.kl_coef": 0.001,
        "trainer.algorithm.kl_estimator": "k3",
        "trainer.algorithm.aggregate": "token_mean",
    }
    assert_has(settings, expected)
    assert [source["path"].partition("/data/")[2] for source in settings["tasks.sources"]] == [
        "a/train.parquet",
        "b/train.parquet",
    ]
    reward = plugins.build("reward", settings["explorer.reward"])
    assert [reward(response, Task(id="t", prompt="?", answer="7")) for response in "78"] == [2, 0]
    not_carried = report.partition("Not carried over")[2].partition("Check these")[0]
    assert all(key in not_carried for key in ("use_kl_in_reward", "tau_neg", "rollout.n"))
    assert "param_offload" in report and "param_offload" not in not_carried


def test_a_trinity_config_keeps_its_task_sets_and_derived_limits(converted):
    settings, report = converted("trinity.yaml", TRINITY)
    expected = {
        "model.path": "some/model",
        "model.max_prompt_tokens": 400,
        "tasks.path.subset": "main",
        "tasks.answer_key": "a",
        "explorer.workflow.system_prompt": "Hi",
        "evaluation.samples": 5,
        "evaluation.top_p": 0.7,
        "trainer.groups_per_step": 16,
        "trainer.algorithm.clip_high": 0.28,
        "trainer.algorithm.kl_estimator": "k2",
        "sync.max_staleness": 2,
    }
    assert_has(settings, expected)
    [held_out] = settings["evaluation.sets"]
    assert (held_out["prompt_key"], held_out["workflow"]) == ("problem", "single_turn")
    assert "auxiliary_models" in report and "hunter2" not in report


@pytest.mark.parametrize(
    ("algorithm", "aggregate"),
    [
        ("algorithm_type: gspo", "token_mean"),
        ("algorithm_type: gspo, policy_loss_fn_args: {clip_range: 0.1}", "episode_mean"),
        ("policy_loss_fn_args: {loss_agg_mode: seq-mean-token-sum}", "token_mean"),
        ("loss_agg_mode: seq-mean-token-sum", "episode_sum"),
    ],
)
def test_the_aggregation_is_the_one_that_trinity_would_use(converted, algorithm, aggregate):
    text = re.sub("algorithm: .*", f"algorithm: {{{algorithm}}}", TRINITY)
    assert converted("trinity.yaml", text)[0]["trainer.algorithm.aggregate"] == aggregate


def test_an_environment_variable_may_give_a_number(converted):
    text = TRINITY.replace("repeat_times: 4", 'repeat_times: "${oc.env:NO_SUCH_VARIABLE,16}"')
    assert converted("trinity.yaml", text)[0]["trainer.groups_per_step"] == 4


def test_a_verl_script_with_tools_does_not_become_a_single_turn_run(converted, tmp_path):
    options = "--config-name='agent' actor_rollout_ref.rollout.multi_turn.tool_config_path=tools.yaml"
    with pytest.raises(ConfigError, match="no workflow named 'TODO'"):
        converted("run.sh", VERL_SCRIPT.replace("$@", options))
    assert '["agent"]  They were not read' in (tmp_path / "new/config.yaml").read_text()


def test_trl_steps_are_updates_and_its_batches_count_responses(converted):
    settings, report = converted("grpo.yaml", TRL_YAML)
    expected = {
        "seed": 42,
        "trainer.groups_per_step": 8,
        "trainer.mini_batches": 4,
        "trainer.epochs": 2,
        "trainer.steps": 10,
        "trainer.warmup_steps": 2,
        "trainer.schedule": "linear",
        "trainer.algorithm.kl_coef": 0.04,
        "operators": ["mask_response_truncated"],
    }
    assert_has(settings, expected)
    [reward] = settings["explorer.reward"]
    assert reward["name"].endswith("/score.py:short") and reward["weight"] == 0.5
    assert "unheard_of" in report


def test_a_trl_command_line_is_read_like_its_yaml(converted):
    command = "trl grpo --model_name_or_path a/b --dataset_name=c/d --reward_funcs score.short --use_peft --lora_r 2"
    assert_has(converted("run.sh", command)[0], {"model.path": "a/b", "tasks.path.path": "c/d", "model.lora.rank": 2})


def test_a_python_script_is_read_without_running_it_and_a_missing_reward_is_not_replaced(converted, tmp_path):
    settings, report = converted("train.py", TRL_PYTHON, "explorer.reward=math")
    expected = {
        "model.path": "some/model",
        "model.lora.rank": 4,
        "model.lora.alpha": 8,
        "tasks.path.split": "train[:5%]",
        "trainer.algorithm.aggregate": "episode_sum",
        "trainer.algorithm.normalize_std": False,
    }
    assert_has(settings, expected)
    assert all(word in report for word in ("learning_rate", "min_p", '"mine"'))
    with pytest.raises(ConfigError, match="no reward named 'TODO'"):
        load_config(tmp_path / "new/config.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: something else", "not a config of Trinity-RFT, verl or TRL"),
        ("run_dir: a\nseed: 1", "not a config of Trinity-RFT, verl or TRL"),
        ("model_name_or_path: a/b\npacking: true", "seems to be for SFT"),
        ("data: {train_batch_size: 8}\nmodel: {partial_pretrain: a/b}", "seems to be for SFT"),
        ("actor_rollout_ref: {actor: {ppo_mini_batch_size: many}}", "ppo_mini_batch_size has a value"),
    ],
)
def test_a_file_that_cannot_be_converted_writes_nothing(converted, tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        converted("other.yaml", text)
    assert not (tmp_path / "new").exists()
