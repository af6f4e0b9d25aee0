"""The commands. Each imports what it needs when it runs, so that `--help` and `sql` start quickly."""

import enum
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from rollbook.errors import RollbookError

USER_ERROR = 2  # the exit code after which the launcher does not restart a worker

app = typer.Typer(
    help="RL fine-tuning with the experience buffer at its centre.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file.", show_default=False)]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE...", help="Such as trainer.steps=10.")]
Launched = Annotated[bool, typer.Option(hidden=True)]


class Format(enum.StrEnum):
    table = "table"
    csv = "csv"
    json = "json"


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write a starter that runs: a config, tasks, a reward and an operator to edit."""
    from rollbook.cli.starter import write_starter

    write_starter(folder)


@app.command()
def run(config: ConfigFile, overrides: Overrides = None) -> None:
    """Start the explorer and the trainer as two processes, or resume the run in run_dir."""
    from rollbook.cli.launcher import launch

    raise typer.Exit(launch(config, overrides or []))


@app.command()
def explore(config: ConfigFile, overrides: Overrides = None, launched: Launched = False) -> None:
    """Run an explorer alone. Several may share a run."""
    from rollbook.cli.sides import run_side

    raise typer.Exit(run_side("explorer", config, overrides or [], launched))


@app.command()
def train(config: ConfigFile, overrides: Overrides = None, launched: Launched = False) -> None:
    """Run the trainer alone."""
    from rollbook.cli.sides import run_side

    raise typer.Exit(run_side("trainer", config, overrides or [], launched))


@app.command()
def sql(
    run: Annotated[str, typer.Argument(help="A run's folder, or a buffer's URL.")],
    query: Annotated[str, typer.Argument(help="One SELECT over experiences, training_log, metrics or failures.")],
    format: Annotated[Format, typer.Option(help="How to print the rows.")] = Format.table,
) -> None:
    """Query a run with read-only SQL, also while it runs."""
    from rollbook.cli import output, runs

    with runs.open_to_read(run) as storage, storage.query(query) as (columns, rows):
        output.PRINTERS[format.value](columns, rows)


def main() -> None:
    try:
        app()
    except (RollbookError, OSError) as error:
        from rollbook.cli.output import printable

        sys.stderr.write(f"error: {printable(str(error))}\n")
        sys.stderr.flush()
        sys.stdout.flush()
        os._exit(USER_ERROR)  # at once: a stuck thread of the user's must not keep the process alive
