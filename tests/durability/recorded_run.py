"""Record the syncs of a whole `rollbook run`, and check what a power cut leaves of it."""

import re
import sys
from pathlib import Path

import torch

from rollbook.buffer import read
from rollbook.config import load_config, run_folder
from rollbook.coordinator import batches, evaluations, run_state
from rollbook.launcher import run_dir
from rollbook.policy.state_dict import read_tensors
from rollbook.sync import evaluation_weights
from rollbook.sync.file_transport import WeightFiles
from rollbook.trainer.checkpoints import verified_files
from tests.durability.disk import Disk
from tests.durability.recorder import Recorder
from tests.records import column

STEPS = 5
# Only one checkpoint is kept, with only the log after it, so a run that loses that checkpoint cannot resume.
SETTINGS = (
    *(f"trainer.steps={STEPS}", "trainer.save_every=2", "trainer.keep_checkpoints=1", "buffer.keep_steps=0"),
    *("evaluation.every=3", f"operators=[{Path(__file__).with_name('plugins.py')}:report_stored_groups]"),
)
SETUPS = {"sqlite": (), "file": ("buffer.storage=file", "sync.method=cuda_ipc")}  # These cover both usual transports.
VISITS = "SELECT * FROM task_history ORDER BY number"
STATE = "SELECT value, group_id FROM operator_state ORDER BY id"


def _highest(pattern, output):
    return max(map(int, re.findall(pattern, output)), default=0)


class RecordedRun:
    """The recording itself is the unbroken run, with which every resumed one is compared."""

    def __init__(self, project, storage):
        self.storage, root = storage, project.folder / "disk"
        project.run_dir = root / "runs/first"
        self._project, self._settings = project, (f"run_dir={project.run_dir}", *SETTINGS, *SETUPS[storage])
        with Recorder(root) as recorder:
            recorder.run([sys.executable, "-m", "rollbook", "run", project.config, *self._settings])
        self.disk = Disk(root, recorder.points)
        self._config = load_config(project.config, self._settings)
        self._model_files, self._weights, self._results = self._read_model(), project.weights(), self._read_results()

    def check_files(self, point):
        """Check, before anything has been restarted, that all that was acknowledged is there and nothing is damaged."""
        folder = self._project.run_dir
        checkpoints = run_folder.checkpoint_steps(folder)
        for step in checkpoints:
            for kind in ("weights", "optimizer"):
                verified_files(run_folder.checkpoint_path(folder, step), kind)
        if (folder / "model").exists():
            assert self._read_model() == self._model_files, "model/ is damaged."
        if "groups are stored" not in point.output:
            return
        assert run_folder.read_run_settings(folder), "config.yaml is lost."
        stored_count = len(column(self._project, STATE))
        assert stored_count >= _highest(r"(\d+) groups are stored", point.output), "A stored group is lost."
        with run_dir.open_readonly(str(folder)) as storage:
            last_step, saved_step = storage.read(run_state.last_step), max(checkpoints, default=0)
            assert last_step >= max(saved_step, _highest(r" trainer +step (\d+)", point.output)), "A step is lost."
            for step in range(saved_step + 1, last_step + 1):
                batch = storage.read(read.load_groups, storage.read(batches.groups_of_step, step))
                assert batch.groups and not batch.corrupt, f"Step {step} has neither a checkpoint nor its groups."
            self._check_promised_weights(storage, has_exited=point.syncing is None)

    def check_resume(self, point):
        """Check that the same command finishes the run, with the results of the unbroken one."""
        for output in self._project.folder.glob("*.out"):
            output.unlink()
        self._project.run(*self._settings)
        assert self._read_results() == self._results
        torch.testing.assert_close(self._project.weights(), self._weights, atol=1e-5, rtol=0)

    def _check_promised_weights(self, storage, has_exited):
        """Check the weights that the trainer would not write again: those to evaluate, and those of a finished run."""
        for version, checksum in storage.read(evaluations.schedule).checksums.items():
            for path in evaluation_weights.saved_weights(self._config, version, checksum).files:
                read_tensors(Path(path), checksum)
        finished, published = storage.read(run_state.get_many, run_state.FINISHED, run_state.PUBLISHED)
        if finished or has_exited:
            assert finished and (self._project.run_dir / "model").exists(), "The finished model is lost."
            read_tensors(WeightFiles(self._project.run_dir).path(STEPS), published["checksum"])

    def _read_model(self):
        """Return the files of model/. The card is written twice, so this only notes whether it has its last part."""
        files = {path.name: path.read_bytes() for path in (self._project.run_dir / "model").glob("[!.]*")}
        return files | {"README.md": b"## Config" in files.get("README.md", b"")}

    def _read_results(self):
        project = self._project
        return project.query(VISITS), project.query(STATE), project.metric("eval/reward"), project.step()
