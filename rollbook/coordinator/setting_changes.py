"""The settings that a run has stored, and the log of how they changed when it was resumed.

Each role's settings are stored in the run's state. A worker that joins with other values changes them for the whole
run, if `config.resume` allows that and no running worker uses the old ones.
"""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa

from rollbook.buffer import served
from rollbook.buffer.schema import NOW, setting_changes
from rollbook.buffer.storages.database import Database
from rollbook.config.resume import SECTIONS_BY_ROLE, Settings, can_change
from rollbook.coordinator import outdated_groups, run_state, task_history
from rollbook.errors import ConfigError, hide_passwords_in
from rollbook.experience import EXPERT

MODEL_WEIGHTS = "model.weights"  # the key of the base model's fingerprint among the settings
TEACHER_WEIGHTS = "teacher.weights"
_NAMED_BY = {MODEL_WEIGHTS: "model.path", TEACHER_WEIGHTS: "trainer.algorithm"}
_COMPARABLE_STARTS = "comparable_starts"  # the `run_state` key of what `comparable_starts` returns

# A run that began before these keys existed has not stored them, and has behaved as if they had these values.
_IMPLIED_SETTINGS: Settings = {
    "evaluation.reward": None,
    "model.chat_template_kwargs": {},
    "tasks.prompt_template": None,
    "tasks.sampler": None,
    "trainer.router_loss_coef": 0.0,
}
# When one of these changes, the rewards of the groups that wait are no longer what the user asks for.
_SCORING_KEYS = {"explorer.reward", "explorer.workflow"}
# Evaluation takes each of these from the explorer, unless it has a value of its own.
_INHERITED_BY_EVALUATION = {
    "explorer.reward": "evaluation.reward",
    "explorer.temperature": "evaluation.temperature",
    "explorer.top_p": "evaluation.top_p",
    "explorer.top_k": "evaluation.top_k",
    "model.max_response_tokens": "evaluation.max_response_tokens",
}
_NO_EFFECT_ON_SAMPLES = ("model.lora", "model.trust_remote_code", f"the set {EXPERT}")  # New adapters add nothing.
_NO_EFFECT_ON_EVALUATION = ("explorer.group_size", "evaluation.samples", *_NO_EFFECT_ON_SAMPLES)


class FixedSettingError(ConfigError):
    """A setting differs that cannot change once the run has trained a step."""


class Change(NamedTuple):
    key: str
    step: int  # the first step with the new value
    old: Any
    new: Any

    def __str__(self) -> str:
        old, new = (json.dumps(hide_passwords_in(value))[:80] for value in (self.old, self.new))
        return f"{self.key} was {old} and is now {new}"


@dataclass(frozen=True)
class History:
    current: Settings  # the trainer's stored settings
    changes: Sequence[Change]  # of both roles, oldest first

    def at(self, step: int) -> Settings:
        """Return the settings that `step` was trained with."""
        return {**self.current, **{change.key: change.old for change in reversed(self.changes) if change.step > step}}

    def first_steps(self) -> list[int]:
        """Return the first step of each stretch that has one set of values."""
        return sorted({1, *(change.step for change in self.changes)})

    def changed_in(self, section: str) -> set[str]:
        prefix = f"{section}."
        return {change.key.removeprefix(prefix) for change in self.changes if change.key.startswith(prefix)}


def history(db: Database) -> History:
    rows = db.execute(sa.select(setting_changes).order_by(setting_changes.c.step, setting_changes.c.key))
    changes = [Change(row.key, row.step, json.loads(row.old_value), json.loads(row.new_value)) for row in rows]
    return History(stored_settings(db, "trainer"), changes)


def stored_settings(db: Database, role: str) -> Settings:
    return run_state.get(db, f"{role}_settings") or {}


def amend(db: Database, role: str, settings: Settings) -> None:
    """Overwrite some of a role's stored settings, without checking them against the old values."""
    db.lock_exclusively()
    run_state.put(db, f"{role}_settings", {**stored_settings(db, role), **settings})


def comparable_starts(db: Database) -> list[int]:
    """Return the versions from which evaluations measure something else than before, since a setting changed."""
    return run_state.get(db, _COMPARABLE_STARTS) or [0]


def comparable_since(db: Database) -> int:
    """Return the oldest version whose evaluation can be compared with the next one."""
    return comparable_starts(db)[-1]


def comparison_warnings(db: Database, evaluated_steps: Sequence[int]) -> list[str]:
    """Return a sentence if the first and the last of these evaluations measure different things."""
    if not evaluated_steps or not any(
        min(evaluated_steps) < start <= max(evaluated_steps) for start in comparable_starts(db)
    ):
        return []
    return ["These evaluations cannot be compared, because a setting that they depend on changed between them."]


def apply(
    db: Database,
    settings_by_role: Mapping[str, Settings],
    joining: Collection[str],
    running: Collection[str],
    max_outdated: int,
) -> list[str]:
    """Make these the run's settings, or raise ConfigError. Return sentences that say what has changed.

    `joining` and `running` are the roles of the workers that bring the settings, and of those that are at work.
    A change may drop up to `max_outdated` groups. More than that were collected on purpose.
    """
    new = {key: value for settings in settings_by_role.values() for key, value in settings.items()}
    stored = {role: _with_implied(stored_settings(db, role)) for role in SECTIONS_BY_ROLE}
    last_step = run_state.last_step(db)
    keys = {role: differing_keys(stored[role], new) for role in stored}
    changes = {key: Change(key, last_step + 1, stored[role][key], new[key]) for role in stored for key in keys[role]}
    if last_step:
        for settings in stored.values():
            check_weights_unchanged(settings, new)
        if fixed := [change for key, change in changes.items() if not can_change(key, change.old, change.new, new)]:
            raise FixedSettingError(
                f"This run began with other settings, which cannot change once it has trained: {_describe(fixed)}. "
                "Change them back, or start a new run."
            )
    for role in running:
        if keys[role]:
            check_weights_unchanged(stored[role], new)
            raise ConfigError(
                f"This run's {role} is running with other settings: {_describe(changes[key] for key in keys[role])}. "
                f"Give every worker the same values, or stop the {role} before you change them."
            )

    reads_examples = "tasks.shuffle" in settings_by_role.get("trainer", {})  # An SFT or DPO trainer has no explorer.
    report = [f"From step {last_step + 1}, a setting changes: {change}." for change in changes.values()]
    usable_count = outdated_groups.count_usable(db) if changes else 0
    if last_step:
        record(db, list(changes.values()))
        outdated_count = _continue_with(db, changes, new)
    else:
        outdated_count = _start_with(db, changes, new, reads_examples)
    if outdated_count and "explorer" not in joining and not reads_examples:
        raise ConfigError(  # Raising undoes the transaction.
            f"The {outdated_count:,} group(s) that wait were generated with other settings: "
            f"{_describe(changes.values())}. To train on them, give the trainer the explorer's values. To generate "
            "them again, use `rollbook run`, or start an explorer with the new values first."
        )
    if outdated_count and usable_count > max_outdated:
        raise ConfigError(
            f"The {usable_count:,} group(s) that wait were generated with other settings: "
            f"{_describe(changes.values())}. Nothing has been changed. To train on them, repeat the earlier values. To "
            f"drop them and generate them again, add buffer.max_outdated_groups={usable_count}."
        )
    if outdated_count:
        report.append(f"{outdated_count:,} waiting group(s) were made with the old settings, so they are dropped.")
    for role, settings in stored.items():
        if not last_step:
            settings = _still_valid(settings, changes, is_replaced=role in joining and role not in running)
        updates = settings_by_role.get(role, {}) if role in joining else {key: new[key] for key in keys[role]}
        run_state.put(db, f"{role}_settings", {**settings, **updates})
    return report


def record(db: Database, changes: Sequence[Change]) -> None:
    """Log changes. Two changes of a key with no step between them become one, or none if they cancel out."""
    for change in changes:
        same_row = sa.and_(setting_changes.c.step == change.step, setting_changes.c.key == change.key)
        earlier = db.execute(sa.select(setting_changes.c.old_value).where(same_row)).scalar()
        old = change.old if earlier is None else json.loads(earlier)
        db.execute(setting_changes.delete().where(same_row))
        if old != change.new:
            values = {"old_value": json.dumps(old), "new_value": json.dumps(change.new), "created_at": NOW}
            db.execute(setting_changes.insert().values(step=change.step, key=change.key, **values))


def differing_keys(stored: Settings, new: Settings) -> list[str]:
    stored = _with_implied(stored)
    return [key for key, value in new.items() if stored.get(key, value) != value]


def check_weights_unchanged(stored: Settings, new: Settings) -> None:
    """Raise ConfigError if the model's or the teacher's weights were replaced under the same name."""
    names = {MODEL_WEIGHTS: f"model.path, {new.get('model.path')},", TEACHER_WEIGHTS: "the teacher"}
    for key, setting in _NAMED_BY.items():
        if key in differing_keys(stored, new) and stored.get(setting) == new.get(setting):
            raise ConfigError(
                f"The weights of {names[key]} are not those that this run has used: they were {stored[key]}, and this "
                f"process finds {new[key]}. Its files have been replaced, its hub name points to another revision, "
                "or another machine holds other files there. Restore the weights, or start a new run in another "
                "run_dir."
            )


def _continue_with(db: Database, changes: Mapping[str, Change], new: Settings) -> int:
    """Prepare a run that has trained for its new settings. Return how many waiting groups are outdated.

    A record holds its own tokens and sampling parameters, so it stays valid when only those settings change.
    """
    if any(_changes_evaluation(key, new) for key in changes):
        evaluated = run_state.get(db, run_state.EVALUATED)
        first_version = 0 if evaluated is None else evaluated + 1
        run_state.put(db, _COMPARABLE_STARTS, sorted({*comparable_starts(db), first_version}))
    if any(_changes_evaluation(key, new) or key == "evaluation.samples" for key in changes):
        outdated_groups.forget_unfinished_evaluation(db)
    if _SCORING_KEYS.isdisjoint(changes):
        return 0
    return outdated_groups.end_reuse(db) + outdated_groups.rerun_waiting(db)


def _start_with(db: Database, changes: Mapping[str, Change], new: Settings, reads_examples: bool) -> int:
    """Make a run without a step start as if it had always had its new settings. Return how many waiting groups go."""
    held_out = {"tasks.eval_path", *(f"the set {task_set['name']}" for task_set in new.get("evaluation.sets", ()))}
    keys = {key for key in changes if not key.startswith(("trainer.", "teacher.")) and key not in _NO_EFFECT_ON_SAMPLES}
    if "trainer.algorithm" in changes and (reads_examples or run_state.get(db, run_state.NEXT_EXAMPLE)):
        keys.add("trainer.algorithm")  # It decides how the examples of SFT and DPO are read.
    if "model.lora" in changes:  # Other tensors train now.
        outdated_groups.forget_scheduled_weights(db)
    if not keys:
        return 0
    if (model_keys := sorted({"model.path", MODEL_WEIGHTS} & keys)) and served.has_episodes(db):
        raise ConfigError(
            f"This run has recorded episodes with another model: {_describe(changes[key] for key in model_keys)}. "
            "They cannot be generated again, and their tokens are that model's. Change it back, or use a new run_dir."
        )
    if outdated_groups.is_training(db):
        raise ConfigError(
            f"This run's trainer is training its first step with other settings: {_describe(changes.values())}. "
            "Give every worker the same values, or stop the trainer before you change them."
        )
    outdated_groups.retire_evaluation(db)
    if all(key in held_out or key.startswith("evaluation.") for key in keys):
        return 0
    outdated_count = outdated_groups.retire_generated(db)
    task_history.forget_tasks(db)
    return outdated_count


def _changes_evaluation(key: str, new: Settings) -> bool:
    if key in _INHERITED_BY_EVALUATION:
        return new.get(_INHERITED_BY_EVALUATION[key]) is None
    return key.startswith(("model.", "explorer.", "evaluation.")) and key not in _NO_EFFECT_ON_EVALUATION


def _still_valid(stored: Settings, changes: Collection[str], is_replaced: bool) -> Settings:
    """Return the stored settings that a run without a step keeps.

    Weights that cannot be read just now have no fingerprint, so the stored one is kept to recognize them later.
    """
    return {
        key: value
        for key, value in stored.items()
        if (_NAMED_BY[key] not in changes if key in _NAMED_BY else not is_replaced)
    }


def _with_implied(stored: Settings) -> Settings:
    # An SFT trainer stores `evaluation.sets` without the rest of that section.
    sections = {key.partition(".")[0] for key in stored if key != "evaluation.sets"}
    return {**{key: value for key, value in _IMPLIED_SETTINGS.items() if key.partition(".")[0] in sections}, **stored}


def _describe(changes: Iterable[Change]) -> str:
    return "; ".join(map(str, changes))
