"""The `save` command."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from rollbook.cli import formatting


def save_command(
    run: Annotated[
        Path, typer.Argument(metavar="RUN", help="A run's folder, one of its checkpoints, or a LoRA adapter's folder.")
    ],
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="The new folder to write the model to.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="KEY=VALUE...", help="Settings such as trainer.device=cpu.")
    ] = None,
    step: Annotated[
        int | None, typer.Option(min=0, max=2**31 - 1, help="Save the weights after this step, not after the last.")
    ] = None,
    best: Annotated[bool, typer.Option("--best", help="Save the weights that have the best evaluation.")] = False,
    merge: Annotated[bool, typer.Option("--merge", help="Merge LoRA weights, whatever model.lora.merge says.")] = False,
) -> None:
    """Write the weights of any step as a Hugging Face folder. The run is not changed, and may be in progress."""
    from rollbook.launcher.save import save_model

    log = logging.getLogger("rollbook")
    log.setLevel(logging.INFO)
    log.addHandler(handler := logging.StreamHandler())
    try:
        description = save_model(run, folder, step, best, merge, overrides or [])
    finally:
        log.removeHandler(handler)
    formatting.print_lines([f"Wrote {description} to {folder}"])
