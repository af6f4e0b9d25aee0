"""Report how far a model's download and loading have got. transformers' own bars would garble the run's log."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from rollbook.coordinator.workers import Worker


def report_weight_loading(worker: Worker) -> None:
    """From now on, keep the number of tensors that transformers has loaded in the worker's status."""
    from transformers.utils import logging

    def counted(tensors: Collection[object]) -> Iterator[object]:
        status = worker.status
        for done, tensor in enumerate(tensors):
            worker.status = f"{status}: {done}/{len(tensors)} tensors"
            yield tensor
        worker.status = status

    def make_bar(factory: Callable[..., object], arguments: tuple, options: dict[str, object]) -> object:
        bar_of_weights = options.get("desc") == "Loading weights" and arguments
        return counted(arguments[0]) if bar_of_weights else factory(*arguments, **options)

    logging.set_tqdm_hook(make_bar)


def downloaded_bytes(model_path: str) -> int | None:
    """Return the size of a Hub model's files in the local cache, or None unless one of them is being downloaded."""
    from huggingface_hub.constants import HF_HUB_CACHE

    blobs = Path(HF_HUB_CACHE, f"models--{model_path.replace('/', '--')}", "blobs")
    try:
        return sum(file.stat().st_size for file in blobs.iterdir()) if any(blobs.glob("*.incomplete")) else None
    except OSError:  # A file was renamed on completion.
        return None
