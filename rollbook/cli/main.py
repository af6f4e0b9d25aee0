"""The commands. Each imports what it needs when it runs, so that `--help` and `sql` start quickly."""

import enum
import os
import sys
import traceback
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from rollbook.errors import USER_ERROR, RollbookError, hide_passwords


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            if hasattr(error, "format_message"):  # a usage error, which quotes the argument at fault
                vars(error)["message"] = hide_passwords(vars(error)["message"])
            raise


app = typer.Typer(
    cls=_Commands,
    help="RL fine-tuning with the experience buffer at its centre.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file.", show_default=False)]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE...", help="Such as trainer.steps=10.")]
Run = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder, or a buffer's URL.", show_default=False)]
File = Annotated[Path, typer.Argument(metavar="FILE", help="A .parquet, .jsonl or .csv file.", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Launched = Annotated[bool, typer.Option(hidden=True)]


class Format(enum.StrEnum):
    table = "table"
    csv = "csv"
    json = "json"


class Layout(enum.StrEnum):
    records = "records"
    sft = "sft"
    preference = "preference"


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write a starter that runs: a config, tasks, a reward and an operator to edit."""
    from rollbook.cli.init import write_starter

    write_starter(folder)


@app.command()
def run(config: ConfigFile, overrides: Overrides = None) -> None:
    """Start the explorers and the trainer as separate processes, or resume the run in run_dir."""
    from rollbook.config import load_config
    from rollbook.launcher.supervisor import launch

    raise typer.Exit(launch(load_config(config, overrides or [])))


@app.command()
def explore(config: ConfigFile, overrides: Overrides = None, launched: Launched = False) -> None:
    """Run an explorer alone. Several may share a run."""
    from rollbook.launcher.worker_main import run_worker

    raise typer.Exit(run_worker("explorer", config, overrides or [], launched))


@app.command()
def train(config: ConfigFile, overrides: Overrides = None, launched: Launched = False) -> None:
    """Run the trainer alone, or under torchrun one of its ranks."""
    from rollbook.launcher.worker_main import run_worker

    raise typer.Exit(run_worker("trainer", config, overrides or [], launched))


@app.command("eval")
def eval_(
    config: ConfigFile,
    overrides: Overrides = None,
    checkpoint: Annotated[Path | None, typer.Option(metavar="DIR", help="Such as RUN/checkpoints/step-000030.")] = None,
) -> None:
    """Score model.path, or a checkpoint of it, on the held-out tasks."""
    from rollbook.cli.eval import evaluate

    evaluate(config, overrides or [], checkpoint)


@app.command()
def sql(
    run: Run,
    query: Annotated[str, typer.Argument(help="One SELECT over experiences, training_log, metrics or failures.")],
    format: Annotated[Format, typer.Option(help="How to print the rows.")] = Format.table,
) -> None:
    """Query a run with read-only SQL, also while it runs."""
    from rollbook.cli import formatting
    from rollbook.launcher import run_dir

    with run_dir.open_readonly(run) as storage, storage.query(query) as (columns, rows):
        formatting.PRINTERS[format.value](columns, rows)


@app.command()
def status(
    run: Run,
    watch: Annotated[bool, typer.Option("--watch", help="Print it again every two seconds.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show where a run stands: its step, workers, groups, drops and speed."""
    from rollbook.cli.inspect import show_status

    show_status(run, watch, as_json)


@app.command()
def show(run: Run, group: Annotated[str, typer.Argument(metavar="GROUP", help="Such as train:0:0.")]) -> None:
    """Print a group's episodes turn by turn, with what became of each."""
    from rollbook.cli.inspect import show_group

    show_group(run, group)


@app.command()
def doctor(run: Run, as_json: AsJson = False) -> None:
    """Look for the faults that spoil a run. The exit code is 1 if one is serious."""
    from rollbook.cli.inspect import show_findings

    raise typer.Exit(int(show_findings(run, as_json)))


@app.command()
def view(run: Run, port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8765) -> None:
    """Serve a web page of the run, to this machine only."""
    from rollbook.cli.inspect import serve_viewer

    serve_viewer(run, port)


@app.command()
def apply(
    run: Run,
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="KEY=VALUE...", help="Such as explorer.reward=mine.py:reward.")
    ] = None,
    into: Annotated[Path | None, typer.Option(metavar="DIR", help="Write the result there, as a new buffer.")] = None,
) -> None:
    """Show what other operators or another reward would make of the stored rollouts."""
    from rollbook.cli import replay as changing

    changing.apply(run, overrides or [], into)


@app.command()
def replay(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run's folder.", show_default=False)],
    into: Annotated[Path, typer.Option(metavar="DIR", help="The new run's folder.", show_default=False)],
    overrides: Overrides = None,
    exclude: Annotated[
        str | None, typer.Option(metavar="CONDITION", help="SQL on experiences: the episodes to train without.")
    ] = None,
) -> None:
    """Train again from the log, with no explorer, as a new run."""
    from rollbook.cli import replay as changing

    raise typer.Exit(changing.replay(run, into, exclude, overrides or []))


@app.command()
def export(
    run: Run,
    file: File,
    where: Annotated[str | None, typer.Option(metavar="CONDITION", help="SQL on experiences.")] = None,
    layout: Annotated[Layout, typer.Option("--as", help="Whole records, or data that TRL loads.")] = Layout.records,
) -> None:
    """Write stored records to a file."""
    from rollbook.cli import formatting
    from rollbook.data import export as exporting
    from rollbook.launcher import run_dir

    with run_dir.open_readonly(run) as storage:
        formatting.print_lines(formatting.export_lines(exporting.export(storage, file, layout.value, where), file))


@app.command("import")
def import_(file: File, run: Run, overrides: Overrides = None) -> None:
    """Store a dataset of conversations or pairs, or the records that `export` wrote. RUN is made if need be."""
    from rollbook.cli.import_export import fill

    fill(file, run, overrides or [])


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # a reply may hold any character
    try:
        app()
    except (RollbookError, OSError) as error:
        from rollbook.utils.text import escape_control_characters

        sys.stderr.write(f"error: {escape_control_characters(hide_passwords(str(error)))}\n")
        sys.stderr.flush()
        sys.stdout.flush()
        # At once: a stuck thread of the user's must not keep the process alive.
        os._exit(getattr(error, "exit_code", USER_ERROR))
    except Exception:
        sys.stderr.write(hide_passwords(traceback.format_exc()))
        sys.exit(1)
