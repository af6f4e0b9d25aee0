"""What the launcher keeps of the datasets that it has checked."""

import gc
import weakref

import pytest

from rollbook.config import load_config
from rollbook.data.dataset import TaskDataset
from rollbook.launcher import supervisor


class WorkersStart(Exception):
    pass


def test_the_launcher_frees_its_datasets_before_the_workers_start(project, monkeypatch):
    references, save = [], TaskDataset.save

    def record_and_save(dataset, path):
        references.append(weakref.ref(dataset))
        save(dataset, path)

    def check_references(_):
        assert [reference() for reference in references] == [None, None]
        raise WorkersStart

    monkeypatch.setattr(TaskDataset, "save", record_and_save)
    monkeypatch.setattr(supervisor, "start_logging", lambda *_: None)
    monkeypatch.setattr(supervisor, "stop_on_signals", check_references)
    gc.disable()  # An idle launcher may never collect a reference cycle.
    try:
        with pytest.raises(WorkersStart):
            supervisor.launch(load_config(project.config, []), ["explorer"])
    finally:
        gc.enable()
