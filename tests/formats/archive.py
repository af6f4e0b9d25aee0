"""A small run in each stored format, kept as a zip that every later release must open.

`python -m tests.formats.archive` writes the current format's. A released format's zip is never written again.
"""

import json
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from rollbook import Experience, Group, open_buffer
from rollbook.buffer import conversation, schema, write
from rollbook.buffer.schema import FORMAT
from rollbook.buffer.storages import connect
from rollbook.config.loader import make_config
from rollbook.config.resume import SECTIONS_BY_ROLE, resume_invariants
from rollbook.coordinator import run_state
from rollbook.data import export
from rollbook.launcher import run_dir
from tests import postgres
from tests.project import PLUGINS, Project

SETTINGS = [
    *("model.path=doors", f"model.policy={PLUGINS}:Doors", "tasks.path=null", "sync.max_staleness=null"),
    *("operators=[mask_response_truncated, {name: reward_range, max: 1}]", "trainer.learning_rate=0.1"),
    *("trainer.groups_per_step=1", "trainer.save_every=2"),
]
NESTED = {
    "run_dir": "/run",
    "model": {"path": "a/model", "lora": {"rank": 4}},
    "tasks": {"sources": [{"name": "a", "path": "/a.csv", "weight": 2, "reward": "math"}]},
    "evaluation": {"sets": [{"name": "b", "path": "/b.csv", "answer_key": "c"}]},
    "trainer": {"algorithm": {"name": "grpo", "kl_coef": 0.1}, "expert": {"path": "/c.csv", "warmup_steps": 1}},
}
EXPORTS = ("records.parquet", "records.jsonl", "records.csv")


def games():
    def game(number, door, **fields):
        return Experience(
            tokens=[door],
            action_mask=[1],
            logprobs=[-1.25],
            finish_reason="stop",
            reward=door % 2,
            token_versions=[0],
            policy_version=0,
            prompt=f"game {number}",
            response="nul \0 \ud83d 🎲",
            inputs={"seen": np.eye(3, dtype=np.float32)[[number % 3]], "image/0": np.full((2, 2, 3), door, np.uint8)},
            step_rewards=[0.5],
            info={"door": door},
        ).replace(**fields)

    return [
        Group(
            id=f"game {n}",
            experiences=[game(n, 0), game(n, 1), game(n, 2, finish_reason="length"), game(n, 1, reward=9)],
        )
        for n in range(5)
    ]


def messages(record):
    return [{"role": "system", "content": "Pick a door."}, {"role": "user", "content": record.prompt}]


def put_games(db):
    """Store the games with what format 2 added: their origin, messages and tasks, and an operator's state."""
    for number, game in enumerate(games()):
        records = [
            record.replace(message_layout=conversation.layout_of(messages(record), [], record.prompt, None))
            for record in game.experiences
        ]
        write.put(db, [write.GroupInsert(Group(id=game.id, experiences=records), source="doors", explorer="host:1")])
        db.upsert(
            schema.task_draws, [{"number": number, "task_id": "doors:0", "rewards": "[0, 1]", "mean_reward": 0.5}]
        )
    db.upsert(schema.task_rows, [{"id": "doors:0", "source": "doors", "split": "train", "data": '{"level": 3}'}])
    db.execute(schema.operator_state.insert().values(operator="mine", key="seen", value="1", group_id="game 0"))


def url_of(storage, run_dir):
    return {"sqlite": f"sqlite:///{run_dir}/book.db", "file": f"file://{run_dir}/book"}[storage]


def restore(number, storage, run_dir, postgres_url=None):
    """Unpack one format's run into `run_dir`, and return its buffer's URL. A queue's snapshot is an SQLite file."""
    kept_as = "sqlite" if storage == "queue" else storage
    with tempfile.TemporaryDirectory() as unpacked:
        shutil.unpack_archive(Path(__file__).with_name(f"format_{number}.zip"), unpacked)
        shutil.copytree(Path(unpacked, kept_as), run_dir)
    if storage == "queue":  # A queue has SQLite's default page size. WAL mode is what `open_buffer` would leave.
        with closing(sqlite3.connect(run_dir / "book.db")) as connection:
            connection.executescript(
                "PRAGMA journal_mode = DELETE; PRAGMA page_size = 4096; VACUUM; PRAGMA journal_mode = WAL"
            )
    if storage != "postgresql":
        return url_of(kept_as, run_dir)
    subprocess.run(["psql", "-q", "-v", "ON_ERROR_STOP=1", "-f", run_dir / "book.sql", postgres_url], check=True)
    return postgres_url


def train(project, url, steps):
    project.finish(project.start("train", *SETTINGS, f"buffer.url={url}", f"trainer.steps={steps}"))


def pinned(config):
    """Return the settings that a resume compares, in the form in which the buffer stores them."""
    return json.loads(json.dumps({role: resume_invariants(config, role) for role in SECTIONS_BY_ROLE}))


def keep_settings(folder):
    """Write the `config.yaml` of a run with every nested section, and the settings that a resume compares."""
    config = make_config(NESTED, []).model_copy(update={"run_dir": folder})
    run_dir.write_config(config)
    (folder / f".{run_dir.CONFIG_FILE}.lock").unlink(missing_ok=True)
    (folder / run_dir.CONFIG_FILE).write_text(
        (folder / run_dir.CONFIG_FILE).read_text().replace(str(folder), NESTED["run_dir"])
    )
    (folder / "pinned.json").write_text(json.dumps(pinned(config)))


def main():
    with tempfile.TemporaryDirectory() as scratch, postgres.server() as server:
        kept = Path(scratch, "kept")
        for storage in ("sqlite", "file", "postgresql"):
            with Project(Path(scratch, storage), "doors") as project:
                url = server.new_database() if storage == "postgresql" else url_of(storage, project.run_dir)
                with open_buffer(url) as buffer:
                    buffer._storage.write(put_games)
                train(project, url, 3)
                with open_buffer(url) as buffer:  # The zip must not name a folder of this machine.
                    buffer._storage.write(run_state.put, run_state.RUN_DIR, None)
            for database in project.run_dir.rglob("*.db"):
                with closing(sqlite3.connect(database)) as connection:
                    connection.execute("VACUUM")
            # The last checkpoint is left out, so that opening the run has to redo a step from the log.
            left_out = shutil.ignore_patterns(".*", "config.yaml", "logs", "model", "weights", "step-000003")
            shutil.copytree(project.run_dir, kept / storage, ignore=left_out)
        dump = [postgres.programs() / "pg_dump", "--no-owner", "--file", kept / "postgresql/book.sql", url]
        subprocess.run(dump, check=True)
        with closing(connect(url, read_only=True)) as storage:
            for name in EXPORTS:
                export.export(storage, kept / name, "records", None)
        keep_settings(kept)
        shutil.make_archive(Path(__file__).with_name(f"format_{FORMAT}"), "zip", kept)


if __name__ == "__main__":
    main()
