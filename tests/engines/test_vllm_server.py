"""Tests against one real vLLM server. The last test kills it."""

import asyncio
import os
import signal
import urllib.request
from pathlib import Path
from unittest import mock

import pytest
import torch

from rollbook import plugins
from rollbook.config import load_config
from rollbook.errors import ConfigError, EngineLost
from rollbook.policy.loader import load_policy
from rollbook.sync import colocation
from tests import tiny
from tests.engines import rig as rigs
from tests.engines.rig import Rig, config_for
from tests.engines.test_contract import LONG, after_some_tokens, assert_agree
from tests.engines.test_torch_engine import as_records, many, sampled
from tests.manual import examples
from tests.project import Project, until

pytestmark = pytest.mark.vllm


@pytest.fixture
def engine(server):
    return {"name": "vllm", "url": server.url}


def test_lora_is_merged_in_and_the_next_explorer_starts_from_the_weights_on_disk(model, engine, tmp_path):
    with Rig(config_for(model, engine, lora={"rank": 4, "targets": ["q_proj", "down_proj"]})) as first:
        for version in (1, 2):
            policy = first.trained(version)
            first.run(first.engine.load(tiny.published(policy.module, tmp_path / "weights", version)))
            assert_agree(first, policy, many(4, tokens=LONG, temperature=0.7))
        with Rig(config_for(model, engine)) as second:
            assert_agree(second, load_policy(second.config, torch.device("cpu")), many())
            with pytest.raises(EngineLost, match="taken over"):
                first.run(first.engine.watch())


def test_weights_that_sleep_has_discarded_are_read_again_unless_new_ones_come(model, engine, tmp_path):
    def sleep_and_wake():
        rig.run(rig.engine.sleep())
        rig.run(rig.engine._backends[0].call_workers("reset_weights"))  # This zeroes them. A CPU's sleep keeps them.
        rig.run(rig.engine.wake())

    with Rig(config_for(model, engine)) as rig:
        sleep_and_wake()
        assert_agree(rig, load_policy(rig.config, torch.device("cpu")), many())
        sleep_and_wake()
        policy = rig.trained(1)
        rig.run(rig.engine.load(tiny.published(policy.module, tmp_path / "weights", 1)))
        assert not rig.engine._weights_are_discarded
        sleep_and_wake()
        assert_agree(rig, policy, many())


def test_several_servers_get_every_version_and_each_keeps_its_episodes(model, server, tmp_path):
    def prompt_tokens(url):
        lines = urllib.request.urlopen(f"{url}/metrics").read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith("vllm:prompt_tokens_total"))

    with rigs.server(config_for(model, "vllm"), tmp_path / "log") as second:
        engine = {"name": "vllm", "url": [server.url, second.url]}
        with Rig(config_for(model, engine)) as rig:
            policy = rig.trained(1)
            rig.run(rig.engine.load(tiny.published(policy.module, tmp_path / "weights", 1)))
            for episode in (10, 11):
                before = [prompt_tokens(url) for url in engine["url"]]
                assert_agree(rig, policy, many(3, episode=episode))
                is_used = [prompt_tokens(url) > count for url, count in zip(engine["url"], before, strict=True)]
                assert is_used == [episode == 10, episode == 11]
        with Project(tmp_path, model) as project:
            project.run(f"explorer.engine={engine}", "sync.method=nccl")
            assert max(project.metric("train/logprob_gap").values()) < 1e-3


def test_a_sync_that_an_explorer_left_open_does_not_block_the_next(model, engine, tmp_path):
    with Rig(config_for(model, engine)) as killed:
        for route in ("pause", "start_weight_update"):
            killed.run(killed.engine._backends[0]._call(route, {}))
    with Rig(config_for(model, engine)) as rig:
        policy = rig.trained(1)
        rig.run(rig.engine.load(tiny.published(policy.module, tmp_path / "weights", 1)))
        assert_agree(rig, policy, many())


def test_a_request_that_the_server_drops_carries_on_from_its_last_token(model, engine):
    async def scenario(engine):
        running = await after_some_tokens(engine, *requests)
        for route in ("pause?mode=abort", "resume"):
            await engine._backends[0]._call(route, {})
        assert not running.done()
        return await running

    with Rig(config_for(model, engine)) as rig:
        rig.engine.tokenizer.eos_ids, requests = set(), many(1, max_tokens=100)
        generation = rig.run(scenario(rig.engine))
        assert (generation.finish_reason, len(generation.tokens)) == ("length", 100)
        expected = load_policy(rig.config, torch.device("cpu")).score(as_records(requests, [generation])).logprobs
        torch.testing.assert_close(sampled([generation]), expected, atol=1e-3, rtol=0)
        metrics = rig.engine.take_metrics()
        assert metrics["tokens"] == 108 and metrics["seconds"] > 0
        assert rig.engine.take_metrics() == {"seconds": 0, "tokens": 0}


@pytest.mark.parametrize("fault", ["non-finite logits", "an error status"])
def test_a_server_that_keeps_failing_ends_the_explorer_and_never_the_request(model, engine, fault, tmp_path):
    async def scenario(engine):
        running = asyncio.create_task(engine.generate(request))
        with pytest.raises(EngineLost, match=f"3 times.*{cause}"):
            await engine.watch()
        assert running.cancel()

    with Rig(config_for(model, engine)) as rig:
        if fault == "non-finite logits":
            (policy := rig.trained(1)).module.get_output_embeddings().weight.data.fill_(torch.nan)
            rig.run(rig.engine.load(tiny.published(policy.module, tmp_path / "weights", 1)))
            [request], cause = many(1), "not finite"
        else:
            [request], cause = many(1, top_p=2.0), "gave 4"
        rig.run(scenario(rig.engine))


def test_a_server_that_does_not_suit_the_config_is_refused_with_the_command_to_start_one(model, tiny_model, engine):
    for config, cause in (
        (config_for(tiny_model, engine), "another model"),
        (config_for(model, engine, max_model_len=500), "context of 400"),
        (config_for(model, {"name": "vllm", "url": f"{engine['url']}/elsewhere"}), "404"),
    ):
        with pytest.raises(ConfigError, match=f"(?s){cause}.*vllm serve"), Rig(config):
            pass


def test_the_docs_command_is_the_one_tested():
    from rollbook.engines.vllm.http_client import server_command  # This needs aiohttp.

    config = load_config(Path("configs/gsm8k.yaml"), ["explorer.engine={name: vllm, url: 'http://127.0.0.1:8000'}"])
    [written] = [example.text for example in examples("docs/vllm.md") if "vllm serve" in example.text]
    assert written.replace("\\", "").split() == server_command(config, 1024).split()


@pytest.mark.parametrize(
    ("name", "is_colocated", "engine_options", "gpus", "storage"),
    [
        ("one_gpu", True, {"gpu_memory_utilization": 0.5}, (0, 0), ""),
        ("two_nodes", False, {"tensor_parallel_size": 2}, (8, 8), "postgresql"),
    ],
    ids=["one_gpu", "two_nodes"],
)
def test_the_gpu_configs_run_when_scaled_down(
    name, is_colocated, engine_options, gpus, storage, model, engine, tmp_path
):
    """Check what makes example a GPU config, and then run it on the shared server. Ray has tests of its own."""
    path = Path(f"configs/{name}.yaml").resolve()
    config = load_config(path, [])
    launcher = config.launcher
    assert plugins.split("engine", config.explorer.engine) == ("vllm", engine_options)
    assert (launcher.ranks * launcher.trainer.gpus, launcher.explorers * launcher.explorer.gpus) == gpus
    assert launcher.explorer.gpus == engine_options.get("tensor_parallel_size", 0)
    assert (config.sync.method, (config.buffer.url or "").partition(":")[0]) == ("nccl", storage)
    with mock.patch("torch.cuda.device_count", return_value=1):
        assert colocation.is_colocated(config) == is_colocated

    overrides = [f"model.path={model}", "model.max_model_len=256", "model.max_response_tokens=12"]
    overrides += [f"tasks.path={tmp_path}/train.jsonl", f"tasks.eval_path={tmp_path}/eval.jsonl"]
    overrides += [f"explorer.engine={engine}", "trainer.steps=2", "trainer.groups_per_step=2"]
    overrides += ["sync.take_turns=true"] if is_colocated else ["launcher={}", "buffer.url=null"]
    with Project(tmp_path, model) as project:
        project.config = path
        project.run(f"run_dir={project.run_dir}", *overrides)
        assert list(project.metric("eval/reward")) == [0, 2]
        assert project.metric("train/logprob_gap")[1] < 1e-3


def test_a_run_scores_what_it_sampled_and_a_dead_server_is_reported_with_no_episode_blamed(model, server, tmp_path):
    settings = (f"explorer.engine={{name: vllm, url: '{server.url}'}}", "sync.method=nccl", "sync.take_turns=true")
    with Project(tmp_path, model) as project:
        project.run(*settings, "explorer.temperature=0.7")
        assert max(project.metric("train/logprob_gap").values()) < 1e-3
        endings = project.query("SELECT DISTINCT finish_reason, stop_reason FROM experiences ORDER BY 1")
        assert [tuple(row.values()) for row in endings] == [("length", "max_response_tokens"), ("stop", "eos")]

        _, explorer = (
            project.start(command, *settings, "explorer.temperature=0.7", "trainer.steps=9999")
            for command in ("train", "explore")
        )
        until(lambda: project.step() > 5)
        os.killpg(server.pid, signal.SIGKILL)
        project.finish(explorer, expect=1)
        assert f"The vLLM server at {server.url}" in project.output() and "Traceback" not in project.output()
        assert project.query("SELECT * FROM failures") == []
        assert max(project.metric("train/logprob_gap").values()) < 1e-3
        project.check_accounts(0)
