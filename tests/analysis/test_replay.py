import shutil
import sqlite3
from contextlib import closing

import pytest
import torch

from tests.analysis.stories import fingerprint
from tests.cli.test_cli import cli
from tests.project import PLUGINS, Project, _command, forks, until

SETTINGS = ("trainer.steps=6", "trainer.save_every=2", "trainer.keep_checkpoints=3")


class Replay(Project):
    """The new run, with the helpers of a project."""

    def __init__(self, folder):
        folder.mkdir()
        self.folder, self.run_dir, self.config = folder, folder / "run", folder / "run/config.yaml"
        self._processes = []

    def begin(self, source, *arguments):
        arguments = ["replay", str(source), "--into", str(self.run_dir), *arguments]
        self._processes.append(
            forks.Process(target=_command, args=(arguments, self.folder / "replay.out"), daemon=True)
        )
        self._processes[-1].start()
        return self._processes[-1]

    def of(self, source, *arguments, expect=0):
        self.finish(self.begin(source, *arguments), expect=expect)
        return self


@pytest.fixture
def new(tmp_path):
    with Replay(tmp_path / "new") as replay:
        yield replay


@pytest.fixture
def other(tmp_path):
    with Replay(tmp_path / "other") as replay:
        yield replay


def same_weights(left, right):
    return all(torch.equal(tensor, right.weights()[name]) for name, tensor in left.weights().items())


def drop_episode(experiences, episode):
    return [e for e in experiences if e.episode_id != episode]


def an_episode_of(project, step):
    return next(row["episode_id"] for row in project.history() if row["step"] == step and row["advantage"] > 0)


def test_unchanged_it_gives_the_same_weights_from_the_base_model(finished, copy, new):
    shutil.rmtree(copy / "checkpoints")
    before = fingerprint(copy)
    assert "Training steps 1 to 6 from the base model" in new.of(copy).output()
    assert same_weights(new, finished)
    for sql in ("SELECT * FROM experiences", "SELECT * FROM training_log", "SELECT * FROM metrics"):
        assert new.query(f"{sql} ORDER BY 1, 2, 3") == finished.query(f"{sql} ORDER BY 1, 2, 3")
    assert fingerprint(copy) == before


def test_an_exclusion_starts_at_the_last_valid_checkpoint_and_equals_a_start_from_the_base(finished, copy, new, other):
    episode = an_episode_of(finished, 4)
    new.of(finished.run_dir, "--exclude", f"episode_id = '{episode}'")
    assert "Step 4 is the first to change.\nTraining steps 3 to 6 from the checkpoint of step 2" in new.output()
    assert not same_weights(new, finished)
    assert new.query("SELECT episode_id FROM experiences WHERE dropped_by = 'excluded'") == [{"episode_id": episode}]

    group = episode.rpartition("/")[0]
    rest = [row["advantage"] for row in new.history() if row["episode_id"].startswith(f"{group}/")]
    assert (len(rest), sum(rest)) == (5, pytest.approx(0, abs=1e-6))  # it has left the baseline
    assert [row for row in new.history() if row["step"] != 4] == [row for row in finished.history() if row["step"] != 4]
    assert list(new.metric("replay/changed")) == [4, 5, 6]
    assert new.metric("train/grad_norm")[4] != finished.metric("train/grad_norm")[4]
    assert list(new.metric("eval/reward")) == [0, 2]

    shutil.rmtree(copy / "checkpoints")
    operator = f"{{name: '{__name__}:drop_episode', episode: '{episode}'}}"
    assert same_weights(other.of(copy, f"operators=[mask_response_truncated, {operator}]"), new)


def test_excluding_one_turn_takes_out_its_whole_episode(project, new):
    project.run(f"explorer.workflow={PLUGINS}:two_turns", "trainer.steps=2")
    [last] = project.query("SELECT id, episode_id FROM experiences WHERE turn = 1 AND status = 'trained' LIMIT 1")
    new.of(project.run_dir, "--exclude", f"id = {last['id']}")
    excluded = new.query("SELECT episode_id, turn FROM experiences WHERE dropped_by = 'excluded' ORDER BY turn")
    assert excluded == [{"episode_id": last["episode_id"], "turn": turn} for turn in (0, 1)]


def test_another_learning_rate_starts_from_the_base_model(finished, new, tiny_model):
    from safetensors.torch import load_file

    assert "from the base model" in new.of(finished.run_dir, "trainer.learning_rate=0").output()
    base = load_file(tiny_model / "model.safetensors")
    assert all(torch.equal(tensor, base[name]) for name, tensor in new.weights().items())
    assert set(new.metric("train/learning_rate").values()) == {0}


def test_a_model_that_cannot_score_the_log_is_refused(finished, new):
    new.of(finished.run_dir, "model.max_model_len=8", expect=2)
    assert "Step 1 cannot be replayed: the model cannot score train:0:0 (max_model_len)" in new.output()


def test_another_reward_trains_the_same_groups_with_new_advantages(finished, new):
    new.of(finished.run_dir, f"explorer.reward={PLUGINS}:constant", "explorer.truncated_reward=1")
    assert new.batches() == finished.batches()
    assert {(row["reward"], row["advantage"]) for row in new.history()} == {(1, 0)}
    assert new.metric("eval/reward") == {}
    means = "SELECT task_id, avg(raw_reward) AS mean FROM experiences GROUP BY task_id"
    gaps = new.query(f"SELECT abs(mean - mean_reward) AS gap FROM ({means}) e JOIN task_history USING (task_id)")
    assert len(gaps) == 12 and max(row["gap"] for row in gaps) < 1e-9
    new.run("trainer.steps=7")
    assert new.metric("eval/reward")[7] == 1


def test_a_run_cut_back_and_continued_repeats_the_original(finished, new):
    new.of(finished.run_dir, "trainer.steps=3")
    assert new.step() == 3
    new.run("trainer.steps=6")
    new.check_accounts(max_staleness=0)
    assert new.batches() == finished.batches()
    assert [row["response"] for row in new.history()] == [row["response"] for row in finished.history()]
    torch.testing.assert_close(new.weights(), finished.weights())


@pytest.mark.slow
def test_a_step_that_is_emptied_is_skipped_also_by_a_resume_and_by_another_replay(finished, new, other):
    new.of(finished.run_dir, "--exclude", "id IN (SELECT experience_id FROM training_log WHERE step IN (1, 5))")
    assert list(new.metric("replay/skipped")) == [1, 5]
    assert sorted({row["step"] for row in new.history()}) == [2, 3, 4, 6]
    weights = new.weights()
    shutil.rmtree(new.run_dir / "checkpoints")
    assert same_weights(other.of(new.run_dir), new)
    shutil.rmtree(new.run_dir / "model")
    new.finish(new.start("train"))
    torch.testing.assert_close(new.weights(), weights, rtol=0, atol=0)
    new.run("trainer.steps=8")
    assert [len(batch) for batch in new.batches()] == [2] * 6


@pytest.mark.slow
def test_a_killed_replay_is_finished_by_train(finished, new, other):
    change = ("trainer.learning_rate=0.002", f"trainer.algorithm={PLUGINS}:SlowGRPO")
    process = new.begin(finished.run_dir, *change)
    until(lambda: new.config.exists() and new.metric("train/loss"))
    process.kill()
    process.join()
    assert not (new.run_dir / "model").exists()
    new.finish(new.start("train"))
    assert same_weights(new, other.of(finished.run_dir, change[0]))
    assert new.history() == other.history()


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["file", "postgresql"])
def test_an_asynchronous_run_with_reuse_on_another_storage(project, new, other, new_url):
    settings = ("sync.max_staleness=2", "buffer.max_uses=2", "buffer.strategy=random")
    project.run(*SETTINGS, *settings, f"buffer.url={new_url()}")
    shutil.rmtree(project.run_dir / "checkpoints")
    assert same_weights(new.of(project.run_dir), project)
    assert new.history() == project.history()

    url = new_url()
    storage = "file" if url.startswith("file") else "sql"
    episode = "episode_id LIKE '%/0'"
    other.of(project.run_dir, f"buffer.url={url}", f"buffer.storage={storage}", "--exclude", episode, "trainer.steps=5")
    assert other.query(f"SELECT 1 FROM experiences WHERE {episode} AND status <> 'dropped'") == []
    other.run("trainer.steps=9")
    other.check_accounts(max_staleness=2, max_uses=2)
    assert other.step() == 9


def test_a_corrupt_group_stops_a_replay_and_is_named_by_the_other_commands(finished, copy, rollbook, tmp_path):
    name = finished.batches()[2][0]
    with closing(sqlite3.connect(copy / "book.db")) as connection, connection:
        connection.execute(
            "UPDATE payloads SET data = x'00' WHERE group_seq IN (SELECT seq FROM groups WHERE id = ?)", [name]
        )
    damage = f"group {name} is corrupt"
    assert damage in rollbook("replay", copy, "--into", tmp_path / "new", expect=2).err
    assert damage in rollbook("show", copy, name, expect=2).err
    [whole] = finished.query("SELECT count(*) AS n FROM experiences")
    exported = cli("export", copy, tmp_path / "rest.jsonl")
    assert f"Wrote {whole['n'] - 6} row(s)" in exported.stdout
    assert damage in exported.stderr


def test_a_run_cannot_be_replayed_into_its_own_buffer(copy, rollbook, tmp_path):
    arguments = ("replay", copy, "--into", tmp_path / "new", f"buffer.url=sqlite:///{copy}/book.db")
    before = fingerprint(copy)
    assert "in use already" in rollbook(*arguments, expect=2).err
    assert fingerprint(copy) == before


@pytest.mark.slow
def test_pruned_steps_are_refused_and_later_ones_are_not(project, new, rollbook, tmp_path):
    project.run(*SETTINGS, "trainer.keep_checkpoints=2", "buffer.keep_steps=0")
    for change in (["trainer.learning_rate=0.1"], ["operators=[]"], ["--exclude", "task_id = 'train:0'"]):
        refusal = rollbook("replay", project.run_dir, "--into", tmp_path / "no", *change, expect=2).err
        assert "etention has pruned steps 1 to 4" in refusal
        assert not (tmp_path / "no").exists()
    output = new.of(project.run_dir, "--exclude", f"episode_id = '{an_episode_of(project, 6)}'").output()
    assert "--exclude cannot search them" in output
    assert "from the checkpoint of step 4" in output
    new.run("trainer.steps=7")
    assert new.batches()[-1] == ["train:12:0", "train:13:0"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--exclude", "rewrd < 0"], "no such column: rewrd"),
        (["--exclude", "1 = 1"], "no step with anything to train on"),
        (["trainer.groups_per_step=3"], "takes each step's groups from the log"),
        (["explorer.temperature=2"], "replay cannot set 'explorer.temperature'"),
        (["trainer.lerning_rate=1"], "Did you mean 'trainer.learning_rate'?"),
        (["buffer.storage=queue"], "A queue lives in memory"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(finished, rollbook, tmp_path, arguments, message):
    assert message in rollbook("replay", finished.run_dir, "--into", tmp_path / "new", *arguments, expect=2).err
    assert list(tmp_path.iterdir()) == []


def test_an_offline_algorithm_of_ones_own_is_replaced_by_its_kind_alone_even_once_it_is_gone(
    project, new, rollbook, tmp_path
):
    mine = project.folder / "mine.py"
    mine.write_text("from rollbook.trainer.algorithms.sft_dpo import SFT\n\nclass Mine(SFT): ...\n")
    project.finish(project.start("train", f"trainer.algorithm={mine}:Mine", "trainer.steps=2"))
    refusal = rollbook("replay", project.run_dir, "--into", tmp_path / "no", "trainer.algorithm=grpo", expect=2).err
    assert "holds SFT or DPO examples" in refusal
    mine.unlink()
    assert same_weights(new.of(project.run_dir, "trainer.algorithm=sft"), project)


def test_it_needs_a_runs_folder_and_a_new_one(finished, rollbook, tmp_path):
    url = f"sqlite:///{finished.run_dir}/book.db"
    assert "needs a run's folder" in rollbook("replay", url, "--into", tmp_path / "new", expect=2).err
    assert "exists already" in rollbook("replay", finished.run_dir, "--into", finished.run_dir, expect=2).err
