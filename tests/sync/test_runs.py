"""Weight sync by broadcast and by shared memory, and a trainer and an explorer colocated on one device."""

import json
from pathlib import Path

import pytest
import torch

from rollbook.config import load_config
from rollbook.errors import ConfigError
from rollbook.launcher.local import LocalBackend
from rollbook.policy.checksum import checksum
from rollbook.policy.state_dict import read_tensors
from rollbook.sync import colocation, connections
from tests.conftest import as_slow
from tests.project import PLUGINS, Project, until

NCCL, IPC, COLOCATED = "sync.method=nccl", "sync.method=cuda_ipc", "sync.take_turns=true"
PUBLISHED = "SELECT value FROM run_state WHERE key = 'published'"
COMPONENTS = Path(__file__).with_name("components.py")


@pytest.fixture(scope="module")
def by_files(tmp_path_factory, tiny_model):
    with Project(tmp_path_factory.mktemp("files"), tiny_model) as project:
        project.run("trainer.steps=12")
        yield project


def pausing_after(project, step):
    """Return the setting that pauses the trainer after it saves `step`, until the project has a file named `resume`."""
    options = f"after: {project.run_dir}/checkpoints/step-{step:06d}, until: {project.folder}/resume"
    return f"trainer.algorithm={{name: {COMPONENTS}:PausingGRPO, {options}}}"


def versions_on_disk(project):
    return [int(path.stem) for path in project.run_dir.glob("weights/[!.]*.safetensors")]


@pytest.mark.parametrize(
    "method", [(NCCL,), *as_slow((IPC, COLOCATED), (IPC,))], ids=["broadcast", "shared in place", "staged"]
)
def test_a_run_without_files_is_the_run_by_files_whichever_worker_is_killed(project, by_files, method):
    settings = (*method, "trainer.steps=12", pausing_after(project, 9))  # The last version is always a file.
    workers = {command: project.start(command, *settings) for command in ("train", "explore")}
    for step, victim in ((2, "explore"), (5, "train"), (8, "explore")):
        until(lambda step=step: project.step() >= step)
        workers[victim].kill()
        workers[victim].join()
        assert versions_on_disk(project) == []
        workers[victim] = project.start(victim, *settings)
    (project.folder / "resume").touch()
    project.finish(*workers.values())
    assert versions_on_disk(project) == [12]
    assert project.history() == by_files.history()
    assert project.metric("eval/reward") == by_files.metric("eval/reward")
    assert project.metric("time/publish") and project.metric("time/load_weights")


@pytest.mark.parametrize(
    ("failing", "message"),
    [
        (f"trainer.algorithm={COMPONENTS}:CannotExport", "The trainer cannot share its weights"),
        (f"explorer.engine={COMPONENTS}:CannotAttach", "An explorer could not load the weights"),
    ],
    ids=["trainer", "explorer"],
)
def test_where_memory_cannot_be_shared_files_serve_and_the_log_says_why(project, by_files, failing, message):
    project.run(IPC, COLOCATED, failing)
    assert project.history() == [row for row in by_files.history() if row["step"] <= 4]
    [line] = [line for line in project.output().splitlines() if "by files" in line]
    assert message in line and "Operation not permitted" in line


def test_a_sharded_lora_trainer_shares_its_weights_at_an_interval(project):
    settings = (
        IPC,
        COLOCATED,
        "launcher.ranks=2",
        "model.lora={rank: 2}",
        "sync.interval=2",
        "trainer.learning_rate=1e-2",
    )
    project.finish(*project.start_ranks(2, *settings), project.start("explore", *settings))
    gaps = project.metric("train/logprob_gap")
    assert max(gaps[1], gaps[3]) < 1e-5 < min(gaps[2], gaps[4]) and "by files" not in project.output()


@pytest.mark.slow
@pytest.mark.parametrize("method", [NCCL, IPC])
def test_an_explorer_that_joins_late_gets_the_current_weights(project, method):
    settings = (
        method,
        "trainer.steps=100000",
        "sync.max_staleness=null",
        "buffer.capacity=40",
        "explorer.concurrency=6",
        f"explorer.engine={{name: {COMPONENTS}:ChecksumEngine, folder: {project.folder}}}",
        pausing_after(project, 3),
    )
    trainer, first = project.start("train", *settings), project.start("explore", *settings)
    checkpoint = project.run_dir / "checkpoints/step-000003"
    until(checkpoint.exists)
    secret = connections.read_secret(project.run_dir) if method == NCCL else None
    late = project.start("explore", *settings)
    loaded = project.folder / f"{late.pid}-3"
    late_checksum = until(lambda: loaded.exists() and loaded.read_text())
    assert late_checksum == checksum(read_tensors(checkpoint / "weights-0.safetensors"))
    (project.folder / "resume").touch()
    first.kill()
    step = project.step()
    until(lambda: project.query(f"SELECT 1 FROM experiences WHERE policy_version > {step + 5}"))
    trainer.terminate()
    project.finish(trainer, expect=143)
    if secret:
        key = connections.key_for(secret, json.loads(project.query(PUBLISHED)[0]["value"])["address"])
        late.kill()
        late.join()
        files = [path.read_bytes() for path in project.folder.rglob("*") if path.is_file()]
        assert not any(text.encode() in content for text in (secret, key) for content in files)
    if method == IPC:  # A trainer that is stopped leaves its version for explorers that go on without it.
        assert versions_on_disk(project) == [project.step()]
        assert "by files" not in project.output()


def between_evaluations(log):
    """Return the log without the sleeps that may follow the first evaluation and precede the last."""
    return log.read_text().removeprefix("sleep wake ").removesuffix("sleep wake ")


def test_colocated_workers_never_work_at_once_and_make_the_same_run(project, by_files):
    log = project.folder / "events"
    project.run(
        *("sync.take_turns=true", "trainer.steps=12", f"explorer.engine={{name: {PLUGINS}:NotingEngine, log: {log}}}"),
        f"trainer.algorithm={{name: {PLUGINS}:NotingGRPO, log: {log}}}",
    )
    assert project.history() == by_files.history()
    assert between_evaluations(log) == "sleep step wake " * 12

    # Each step logs the generation of its own batch, and none of an evaluation's.
    seconds, rates = project.metric("time/generate"), project.metric("rollout/tokens_per_second")
    sampled = project.query(
        "SELECT policy_version + 1 AS step, sum(response_tokens) AS tokens FROM experiences "
        "WHERE split = 'train' GROUP BY policy_version"
    )
    logged = {step: seconds[step] * rates[step] for step in seconds}
    assert logged == pytest.approx({row["step"]: row["tokens"] for row in sampled})


def test_an_engine_wakes_for_work_that_comes_without_new_weights(project):
    log = project.folder / "events"
    project.run(
        *(COLOCATED, "trainer.steps=1", f"explorer.engine={{name: {PLUGINS}:NotingEngine, log: {log}}}"),
        f"trainer.algorithm={{name: {COMPONENTS}:FirstBatchIsNonFinite, log: {log}}}",
    )
    assert between_evaluations(log) == "sleep step wake " * 2


def test_an_engine_sleeps_from_one_sync_to_the_next(project):
    log = project.folder / "events"
    project.run(
        *(COLOCATED, "sync.interval=2", f"explorer.engine={{name: {PLUGINS}:NotingEngine, log: {log}}}"),
        f"trainer.algorithm={{name: {PLUGINS}:NotingGRPO, log: {log}}}",
    )
    assert between_evaluations(log) == "sleep step step wake " * 2


@pytest.mark.parametrize(
    ("overrides", "shared", "colocated"),
    [
        ([], True, True),
        (["launcher.ranks=2", "explorer.device=cuda:1"], True, True),
        (["sync.max_staleness=1"], True, False),
        (["explorer.device=cuda:1"], False, False),
        (["trainer.device=cpu"], False, False),
        (["launcher.explorer.gpus=1"], False, False),
        (["explorer.engine={name: vllm, url: 'http://127.0.0.1:1'}"], False, False),
        (["launcher={name: ray, explorer: {gpus: 0.5}, trainer: {gpus: 0.5}}"], True, True),
    ],
)
def test_workers_are_colocated_by_default_in_lockstep_on_one_gpu(project, overrides, shared, colocated, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    config = load_config(project.config, overrides)
    assert (colocation.share_a_gpu(config), colocation.is_colocated(config)) == (shared, colocated)


def test_explorers_are_not_given_the_gpus_of_ranks(project, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    with pytest.raises(ConfigError, match="need 10 GPUs"):
        LocalBackend(load_config(project.config, ["launcher={ranks: 8, explorer: {gpus: 2}}"]))


@pytest.mark.parametrize(("older", "name"), [("online", "nccl"), ("offline", "checkpoint")])
def test_older_names_are_accepted_with_a_warning(project, older, name, caplog):
    assert load_config(project.config, [f"sync.method={older}"]).sync.method == name
    assert f"'{older}' is an older name of '{name}'" in caplog.text


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["sync.take_turns=true", "sync.max_staleness=2"], "needs lockstep"),
        (["launcher.address=auto"], "need `name: ray`"),
        (["launcher=ray", "launcher.trainer.gpus=2"], "Raise `ranks`"),
        (["launcher.explorer.gpus=0.5"], "whole numbers"),
        (["launcher.rank=2"], "Did you mean 'launcher.ranks'"),
        (["explorer.engine={name: vllm, url: 'http://127.0.0.1:1', tensor_parallel_size: 2}"], "server's command line"),
        (["explorer.engine={name: vllm, arguments: {logprobs_mode: raw_logprobs}}"], "sets it from other config keys"),
    ],
)
def test_settings_that_cannot_work_are_refused(project, overrides, cause):
    with pytest.raises(ConfigError, match=cause):
        load_config(project.config, overrides)
