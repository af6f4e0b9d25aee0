"""Monitors copy the `metrics` view to a dashboard. Each runs in a process of its own, so none can stop training."""

import importlib
import uuid
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import PrivateAttr

from rollbook.errors import require_extra
from rollbook.plugins import Options
from rollbook.utils.atomic_io import atomic_path


class _Monitor(Options):
    """A monitor has three methods: `start(run_dir, settings)`, `log(step, metrics)` and `close()`."""

    package: ClassVar[str]  # the client library, and the name of the extra that installs it
    _client: Any = PrivateAttr(None)

    def model_post_init(self, _context: object) -> None:
        require_extra(self.package)


class TensorBoard(_Monitor):
    package: ClassVar[str] = "tensorboard"

    def start(self, run_dir: Path, settings: dict[str, object]) -> None:
        self._client = importlib.import_module("tensorboard.summary").Writer(str(run_dir / "tensorboard"))

    def log(self, step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self._client.add_scalar(name, value, step)
        self._client.flush()

    def close(self) -> None:
        self._client.close()


class Wandb(_Monitor):
    package: ClassVar[str] = "wandb"

    project: str = "rollbook"
    entity: str | None = None
    mode: Literal["online", "offline"] = "online"

    def start(self, run_dir: Path, settings: dict[str, object]) -> None:
        wandb = importlib.import_module("wandb")
        id_file = run_dir / ".wandb-id"  # With the same id, a resumed run continues its curves.
        if not id_file.exists():
            with atomic_path(id_file) as partial:
                partial.write_text(uuid.uuid4().hex[:12])
        options = {"id": id_file.read_text(), "resume": "allow" if self.mode == "online" else None}
        self._client = wandb.init(dir=run_dir, name=run_dir.name, config=settings, **self.model_dump(), **options)
        self._client.define_metric("*", step_metric="step")  # An evaluation may arrive after later steps.

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._client.log(metrics | {"step": step})

    def close(self) -> None:
        self._client.finish()


class SwanLab(_Monitor):
    package: ClassVar[str] = "swanlab"

    project: str = "rollbook"
    workspace: str | None = None
    mode: Literal["online", "offline"] = "online"

    def start(self, run_dir: Path, settings: dict[str, object]) -> None:
        self._client = importlib.import_module("swanlab")
        self._client.init(log_dir=str(run_dir / "swanlab"), name=run_dir.name, config=settings, **self.model_dump())

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._client.log(metrics, step=step)

    def close(self) -> None:
        self._client.finish()
