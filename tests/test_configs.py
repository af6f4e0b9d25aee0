"""Every config that ships runs. One that `TABLE` does not list runs for two steps on the tiny model."""

import json
import math
from importlib import resources
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from rollbook import plugins
from rollbook.config import Config, load_config
from rollbook.data.dataset import TaskDataset
from tests.manual import ROOT, STEPS, Needs, Reader, RunBy, With, source_of


def alfworld_games(folder):
    from tests.envs.test_text_games import PROBLEM

    data = resources.files("alfworld") / "data"
    game = {"pddl_domain": (data / "alfred.pddl").read_text(), "grammar": (data / "alfred.twl2").read_text()}
    for split in ("train", "valid_unseen"):
        (trial := folder / "alfworld/json_2.1.1" / split / "apple/trial").mkdir(parents=True)
        (trial / "game.tw-pddl").write_text(json.dumps(game | {"pddl_problem": PROBLEM, "solvable": True}))


def reward_model(folder):
    from tests.explorer.rewards.test_reward_model import save_classifier

    save_classifier(folder / "classifier")


FEW = ("trainer.groups_per_step=1", "explorer.group_size=2")
ONE_GAME = ("tasks.path.count=1", "tasks.eval_path.count=1", "tasks.eval_path.first=0", "model.max_model_len=2048")
ONE_WALKTHROUGH = ("trainer.expert.warmup_steps=1", "trainer.expert.path.count=1", "trainer.expert.path.first=0")
SHORT_GAMES = ("explorer.workflow.max_env_steps=2", "explorer.workflow.env={name: alfworld, processes: 1}")
WARM_UP_AND_RL = ("trainer.expert.warmup_steps=1", "tasks.eval_path.count=2", "explorer.reward=math")
ON_VLLM = "tests/engines/test_vllm_server.py::test_the_gpu_configs_run_when_scaled_down"

TABLE = {
    "configs/alfworld.yaml": With(*FEW, *SHORT_GAMES, model="bytes", prepare=alfworld_games, slow=True),
    "configs/calculator.yaml": With(*FEW, *WARM_UP_AND_RL, "model.max_model_len=1024", model="bytes"),  # a token a byte
    "configs/code.yaml": With(*FEW, "tasks.eval_path.count=1", model="bytes", slow=True),
    "configs/curriculum.yaml": With(*FEW, "tasks.eval_path.per_level=1", model="bytes"),
    "configs/gsm8k.yaml": RunBy(
        "tests/data/test_samples.py::test_the_gsm8k_config_runs_with_a_small_model_and_local_files"
    ),
    "configs/mahjong.yaml": RunBy("tests/explorer/workflows/test_self_play.py::test_mahjong_is_learned"),
    "configs/mcp.yaml": With(*FEW, *WARM_UP_AND_RL, "model.max_model_len=1024", model="bytes", slow=True),
    "configs/openenv.yaml": RunBy("tests/envs/test_openenv.py::test_the_config_runs"),
    "configs/one_gpu.yaml": Needs("vLLM", ON_VLLM),
    "configs/two_nodes.yaml": Needs("vLLM", ON_VLLM),
    "configs/quickstart.yaml": RunBy("tests/runs/test_real_model.py::test_the_quickstart_learns"),
    "configs/reasoning_gym.yaml": With(
        *FEW, "tasks.eval_path.count=1", "model.max_model_len=1024", model="bytes", slow=True
    ),
    "configs/reward_model.yaml": With(
        *FEW, "tasks.eval_path.count=1", "explorer.reward.path=classifier", prepare=reward_model, slow=True
    ),
    "configs/textworld.yaml": With(*FEW, *ONE_GAME, *ONE_WALKTHROUGH, model="bytes", slow=True),
    "configs/vision.yaml": With(*FEW, "tasks.eval_path.count=1", model="vision"),
    "examples/calculator_agent.yaml": RunBy(
        "tests/explorer/workflows/test_agent.py::test_the_example_runs_on_the_openai_agents_sdk"
    ),
    "examples/nim.yaml": RunBy(
        "tests/explorer/workflows/test_self_play.py::test_the_example_game_is_short_and_is_learned"
    ),
}

CONFIG_PATHS = [path for folder in ("configs", "examples") for path in sorted((ROOT / folder).rglob("*.y*ml"))]
CONFIGS = {name: TABLE.get(name, With()) for name in (path.relative_to(ROOT).as_posix() for path in CONFIG_PATHS)}
RUN_HERE = [  # The quick suite has runs of the algorithms in tests/trainer/algorithms.
    pytest.param(name, marks=[pytest.mark.slow] * (coverage.slow or name.startswith("configs/algorithms/")))
    for name, coverage in CONFIGS.items()
    if isinstance(coverage, With)
]


def test_the_table_names_only_configs_that_exist():
    assert TABLE.keys() <= CONFIGS.keys()


@pytest.mark.parametrize("name", RUN_HERE)
def test_a_config_runs(name, tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)  # An override may name a folder that `prepare` has made.
    with Reader(tmp_path, tiny_model) as reader:
        overrides = [f"run_dir={reader.run_dir}", *reader.prepare(CONFIGS[name])]
        if isinstance(held_out := load_config(ROOT / name, overrides).tasks.eval_path, Path):
            (few := tmp_path / held_out.name).write_text("".join(held_out.read_text().splitlines(True)[:4]))
            overrides.append(f"tasks.eval_path={few}")
        settings = reader.run_small(ROOT / name, *overrides)
        losses = reader.metric("train/loss")
        assert list(losses) == list(range(1, STEPS + 1)) and all(map(math.isfinite, losses.values()))
        if CONFIGS[name].model == "tiny":  # The other models earn no reward, so they have no gradient.
            assert max(reader.metric("train/grad_norm").values()) > 0
            if settings.model.path:
                base = load_file(tiny_model / "model.safetensors")
                assert any(
                    (weight.numpy() != base[key]).any() for key, weight in reader.weights().items() if key in base
                )
        if settings.tasks.eval_path:
            assert list(reader.metric("eval/reward") or reader.metric("eval/loss")) == [0, STEPS]


@pytest.mark.parametrize("name", [name for name, coverage in CONFIGS.items() if not isinstance(coverage, With)])
def test_a_config_that_runs_elsewhere_is_valid_and_its_test_exists(name):
    coverage = CONFIGS[name]
    config = load_config(ROOT / name)
    assert config.trainer.steps > 0
    assert Config.model_validate_json(config.model_dump_json()).model_dump() == config.model_dump()  # as workers get it
    for task_set in config.train_sets() + config.eval_sets():
        if isinstance(task_set.path, Path):
            assert len(TaskDataset(task_set, config.purpose)) > 0
    if isinstance(coverage, Needs):
        assert plugins.label("engine", config.explorer.engine) == coverage.what.lower()
    if coverage.test:
        source = source_of(coverage.test)
        assert name in source or not isinstance(coverage, RunBy)
