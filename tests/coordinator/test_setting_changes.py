"""What a worker with other settings does to a run, on every storage."""

import pytest

from rollbook.buffer import leases, write
from rollbook.buffer.write import GroupInsert
from rollbook.config.loader import make_config
from rollbook.config.resume import resume_invariants, with_step_settings
from rollbook.coordinator import run_state, setting_changes
from rollbook.coordinator.setting_changes import Change, FixedSettingError
from rollbook.errors import ConfigError
from rollbook.launcher.resuming import max_outdated_groups
from tests.project import PLUGINS
from tests.records import column, group

BOTH = ("explorer", "trainer")
OTHER_REWARD = f"explorer.reward={PLUGINS}:ones"
only_on_sqlite = pytest.mark.parametrize("storage", ["sqlite"])


class Run:
    def __init__(self, buffer):
        self.buffer, self.read, self.write = buffer, buffer._storage.read, buffer._storage.write

    def join(self, *overrides, roles=BOTH, running=()):
        config = make_config({"run_dir": "/run", "model": {"path": "base"}}, overrides)
        settings = {role: resume_invariants(config, role) for role in BOTH}
        return self.write(setting_changes.apply, settings, roles, running, max_outdated_groups(config))

    def generate(self, number, **fields):
        generated = group(f"train:{number}:0", episode_id=f"train:{number}:0/0", policy_version=0)
        return self.write(write.put, [GroupInsert(generated, task_number=number, attempt=0, **fields)])

    def evaluate(self):
        self.write(write.put, [GroupInsert(group("eval:0@0", policy_version=0), evaluation=True)])
        self.write(run_state.put_metrics, 0, {"eval/reward": 0.5})
        self.write(run_state.put, run_state.EVALUATED, 0)

    def train(self):
        self.write(leases.ack, leases.Ack("trainer", [], [], 1, self.read(run_state.last_step) + 1))

    def changes(self):
        return self.read(setting_changes.history).changes

    def groups(self):
        rows = self.buffer.query("SELECT DISTINCT group_id, status, dropped_by FROM experiences")
        return {row["group_id"]: row["dropped_by"] or row["status"] or "eval" for row in rows}


@pytest.fixture
def run(buffer):
    return Run(buffer)


def test_each_step_keeps_the_settings_that_it_had(run):
    for overrides in [(), ("trainer.learning_rate=0.1",), ("trainer.learning_rate=0.2", "explorer.top_k=5")]:
        run.join(*overrides)
        run.train()
    assert run.changes() == [
        Change("trainer.learning_rate", 2, 1e-6, 0.1),
        Change("explorer.top_k", 3, 0, 5),
        Change("trainer.learning_rate", 3, 0.1, 0.2),
    ]
    history = run.read(setting_changes.history)
    assert [history.at(step)["trainer.learning_rate"] for step in (1, 2, 3, 4)] == [1e-6, 0.1, 0.2, 0.2]


@only_on_sqlite
def test_changes_with_no_step_between_them_are_one_change(run):
    run.join()
    run.train()
    run.join("trainer.epochs=2")
    run.join("trainer.epochs=3")
    assert run.changes() == [Change("trainer.epochs", 2, 1, 3)]
    run.join()
    assert run.changes() == []


@only_on_sqlite
@pytest.mark.parametrize(
    ("before", "after", "is_allowed"),
    [
        ("trainer.algorithm=grpo", "trainer.algorithm.kl_coef=0.1", True),
        ("trainer.algorithm=grpo", "trainer.algorithm=opmd", True),
        (f"trainer.algorithm={PLUGINS}:SlowGRPO", f"trainer.algorithm={{name: {PLUGINS}:SlowGRPO, seconds: 1}}", True),
        ("model.lora={}", "model.lora={merge: false}", True),
        ("seed=0", "model.max_response_tokens=9", True),
        ("seed=0", "evaluation.samples=4", True),
        ("trainer.algorithm=grpo", "trainer.algorithm=ppo", False),
        ("trainer.algorithm=grpo", "trainer.algorithm=sft", False),
        (f"trainer.algorithm={PLUGINS}:SlowGRPO", "trainer.algorithm=grpo", False),
        ("model.lora={}", "model.lora={rank: 2}", False),
        ("seed=0", "seed=1", False),
        ("seed=0", "tasks.shuffle=true", False),
    ],
)
def test_the_first_step_fixes_what_the_log_cannot_honour(run, before, after, is_allowed):
    for override in (after, before):
        run.join(override)
    run.train()
    if is_allowed:
        assert run.join(after) and [change.step for change in run.changes()] == [2]
    else:
        with pytest.raises(FixedSettingError, match=after.partition("=")[0]):
            run.join(after)
        assert not run.changes()


def test_a_logged_algorithm_is_loaded_from_where_its_file_is_now():
    trainer = {"algorithm": {"name": "/moved/mine.py:Mine", "beta": 2}}
    logged = {"trainer.algorithm": {"name": "mine.py:Mine", "beta": 1}}
    assert with_step_settings(trainer, logged) == {"algorithm": {"name": "/moved/mine.py:Mine", "beta": 1}}


@only_on_sqlite
def test_a_setting_cannot_change_under_a_worker_that_uses_it(run):
    run.join()
    run.train()
    with pytest.raises(ConfigError, match=r"trainer is running with other settings: trainer\.epochs was 1"):
        run.join("trainer.epochs=2", roles=["explorer"], running=["trainer"])
    run.join("explorer.top_k=3", roles=["explorer"], running=["trainer"])
    with pytest.raises(ConfigError, match=r"explorer is running with other settings: explorer\.top_k was 3"):
        run.join(roles=["explorer"], running=BOTH)
    assert [change.key for change in run.changes()] == ["explorer.top_k"]


def test_waiting_groups_train_after_a_new_temperature_and_are_run_again_after_a_new_reward(run):
    run.join()
    run.train()
    run.generate(7)
    run.buffer.put([group("imported")])
    run.join("explorer.temperature=0.5")
    with pytest.raises(ConfigError, match=r"1 group\(s\) that wait"):  # A trainer alone cannot generate them again.
        run.join(OTHER_REWARD, roles=["trainer"])
    assert run.groups() == {"train:7:0": "ready", "imported": "ready"} and len(run.changes()) == 1
    run.join(OTHER_REWARD)
    assert run.groups() == {"train:7:0": "outdated", "imported": "ready"}
    assert run.buffer.query("SELECT task_number, attempt FROM claims") == [{"task_number": 7, "attempt": 1}]


@only_on_sqlite
@pytest.mark.parametrize(("override", "has_trained"), [("explorer.temperature=0.5", False), (OTHER_REWARD, True)])
def test_a_forgotten_override_does_not_drop_a_collection(run, override, has_trained):
    run.join(override, roles=["explorer"])
    if has_trained:
        run.train()
    for number in range(5):  # This is one more than a batch.
        run.generate(number)
    with pytest.raises(ConfigError, match=r"add buffer\.max_outdated_groups=5"):
        run.join()
    assert run.join(override) == [] and run.groups() == {f"train:{number}:0": "ready" for number in range(5)}
    run.join("buffer.max_outdated_groups=5")
    assert set(run.groups().values()) == {"outdated"}


def test_a_group_with_the_old_reward_is_not_used_again(run):
    run.join()
    group_pks = run.generate(0)
    run.write(leases.hold, group_pks, "trainer", 60)
    run.write(leases.ack, leases.Ack("trainer", group_pks, [], max_uses=3, step=1))
    run.join(OTHER_REWARD)
    assert run.groups() == {"train:0:0": "outdated"} and not run.buffer.query("SELECT * FROM claims")


def test_a_run_without_a_step_starts_again_and_keeps_its_old_records(run):
    run.join()
    run.generate(0)
    run.evaluate()
    run.buffer.put([group("imported")])
    run.join("trainer.algorithm=ppo", "model.lora={}")
    assert run.groups() == {"train:0:0": "ready", "eval:0@0": "eval", "imported": "ready"}
    run.join("evaluation.samples=2")
    assert run.groups() == {"train:0:0": "ready", "eval:0@0#3": "eval", "imported": "ready"}
    assert not column(run.buffer, "SELECT name FROM metrics") and run.read(run_state.get, run_state.EVALUATED) is None
    run.join("model.path=other")
    assert run.generate(0)
    assert run.groups() == {"train:0:0#3": "outdated", "train:0:0": "ready", "eval:0@0#3": "eval", "imported": "ready"}
    assert not run.changes()


@only_on_sqlite
def test_only_a_change_to_what_evaluation_measures_starts_a_new_series(run):
    run.join("evaluation.temperature=0")
    run.evaluate()
    run.train()
    run.join("evaluation.temperature=0", "explorer.temperature=2", "evaluation.samples=3", "trainer.epochs=2")
    assert run.read(setting_changes.comparable_starts) == [0]
    run.join("evaluation.temperature=0", OTHER_REWARD)
    assert run.read(setting_changes.comparable_starts) == [0, 1]


def test_a_key_that_an_older_run_did_not_store_has_had_its_default():
    stored = {"model.path": "base", "tasks.shuffle": False}
    new = {"model.chat_template_kwargs": {}, "trainer.router_loss_coef": 0.1, "tasks.sampler": "curriculum"}
    assert setting_changes.differing_keys(stored, stored | new) == ["tasks.sampler"]
    assert setting_changes.differing_keys({"evaluation.samples": 1}, {"evaluation.reward": "math"})
