import json
import shutil
from pathlib import Path

import psycopg
import pytest
import sqlalchemy as sa
import torch
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from rollbook import open_buffer
from rollbook.buffer import conversation, read, schema
from rollbook.config import load_config
from rollbook.coordinator import setting_changes
from rollbook.data import import_records
from rollbook.launcher import replay, run_dir
from tests.analysis.stories import fingerprint, query
from tests.conftest import DURABLE
from tests.formats import archive
from tests.project import Project

FORMATS = range(1, int(schema.FORMAT) + 1)


@pytest.fixture(params=FORMATS)
def stored(request, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name(f"format_{request.param}.zip"), tmp_path / "stored")
    return tmp_path / "stored"


@pytest.mark.parametrize("storage", DURABLE)
@pytest.mark.filterwarnings("ignore:.*expression-based index")  # SQLAlchemy cannot read one back from SQLite.
def test_the_migrations_make_the_tables_that_the_code_uses(storage, buffer):
    def differences(db):
        options = {"version_table": schema.VERSION_TABLE, "compare_type": storage == "postgresql"}
        if storage == "postgresql":  # SQLAlchemy reads the catalogue as text
            db.driver.cursor_factory = psycopg.Cursor
        order = {
            name: [c["name"] for c in sa.inspect(db.connection).get_columns(name)] for name in schema.metadata.tables
        }
        assert order == {name: table.c.keys() for name, table in schema.metadata.tables.items()}
        return compare_metadata(MigrationContext.configure(db.connection, opts=options), schema.metadata)

    assert buffer._storage.read(differences) == []


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("unbroken"), "doors") as project:
        with open_buffer(url := archive.url_of("sqlite", project.run_dir)) as buffer:
            buffer.put(archive.games())
        archive.train(project, url, 5)
        yield project


@pytest.mark.parametrize("number", FORMATS)
def test_a_run_stored_in_any_format_opens_whole_and_resumes(number, storage, url, unbroken, tmp_path):
    with Project(tmp_path / "old", "doors") as old:
        stored_url = archive.restore(number, storage, old.run_dir, url)
        url = url if storage == "queue" else stored_url
        with run_dir.host_queue(load_config(old.config, [*archive.SETTINGS, f"buffer.url={url}"])):
            archive.train(old, url, 5)
        with open_buffer(stored_url) as buffer:
            assert buffer._storage.read(read.load_groups, [1, 2, 3, 4, 5], True).groups == archive.games()
        assert "redoing step 3" in old.output()
        assert old.history() == unbroken.history()
        torch.testing.assert_close(old.weights(), unbroken.weights())


@pytest.mark.parametrize("number", FORMATS)
def test_a_run_stored_in_any_format_is_replayed_without_being_changed(number, tmp_path):
    with Project(tmp_path, "doors") as old:
        archive.restore(number, "sqlite", old.run_dir)
        run_dir.write_config(load_config(old.config, archive.SETTINGS))
        before = fingerprint(old.run_dir)
        _, planner = replay.create_replay(str(old.run_dir), tmp_path / "replayed", "group_id = 'game 2'", [])
        assert (planner.start_step, planner.last_valid_step) == (2, 2)
        assert {row["step"] for row in query(tmp_path / "replayed", "SELECT step FROM training_log")} == {1, 2}
        assert fingerprint(old.run_dir) == before


@pytest.mark.parametrize("storage", DURABLE)
@pytest.mark.parametrize("number", FORMATS[1:])
def test_what_format_2_added_is_kept(number, storage, url, tmp_path):
    with open_buffer(archive.restore(number, storage, tmp_path / "run", url)) as buffer:
        assert buffer.query("SELECT DISTINCT source, explorer FROM experiences") == [
            {"source": "doors", "explorer": "host:1"}
        ]
        assert buffer.query("SELECT id, visits, mean_reward, data FROM tasks") == [
            {"id": "doors:0", "visits": 5, "mean_reward": 0.5, "data": '{"level": 3}'}
        ]
        assert buffer.query("SELECT key, value FROM operator_state") == [{"key": "seen", "value": "1"}]
        [record, *_] = buffer._storage.read(read.load_groups, [1]).groups[0].experiences
        assert conversation.conversation_of(record, None).messages[:-1] == archive.messages(record)


def test_a_stored_config_loads_and_counts_as_unchanged(stored):
    now, before = archive.pinned(load_config(stored / "config.yaml")), json.loads((stored / "pinned.json").read_text())
    assert before["trainer"]["model.lora"] == {"rank": 4}
    for role, settings in before.items():
        assert not setting_changes.differing_keys(settings, now[role])


@pytest.mark.parametrize("name", archive.EXPORTS)
def test_exported_records_import_whole(stored, name):
    assert [entry.group for entry in import_records.read_groups(stored / name)] == archive.games()
