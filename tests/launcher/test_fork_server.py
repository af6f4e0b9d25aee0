"""When the launcher forks its workers."""

from contextlib import closing

import pytest

from rollbook.config import load_config
from rollbook.launcher import fork_server


@pytest.mark.parametrize("role", ["explorer", "trainer"])
def test_a_worker_with_its_own_thread_count_gets_a_new_interpreter(tmp_path, monkeypatch, role):
    config = load_config(None, [f"run_dir={tmp_path}", "model.path=name", f"launcher.{role}.cpus=3"])
    monkeypatch.setattr(fork_server, "WorkerProcess", lambda *_: "new interpreter")
    with closing(fork_server.ForkServer(config, {"explorer": 1, "trainer": 1})) as server:
        assert server.start_process(role, "id", config, {"OMP_NUM_THREADS": "3"}) == "new interpreter"
