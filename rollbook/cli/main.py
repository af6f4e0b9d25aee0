"""The commands. Each one imports what it needs when it runs, so that `--help`, `sql` and `status` start quickly."""

import atexit
import dataclasses
import enum
import gc
import json
import os
import sys
import traceback
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import rollbook
from rollbook.cli import formatting
from rollbook.cli.save import save_command
from rollbook.errors import USER_ERROR, RollbookError, hide_passwords
from rollbook.utils.text import escape_control_characters


class _PasswordHidingGroup(TyperGroup):
    """Hides passwords in usage errors, which quote the offending argument."""

    def invoke(self, ctx: Any) -> object:
        try:
            return super().invoke(ctx)
        except Exception as error:
            if hasattr(error, "format_message"):
                vars(error)["message"] = hide_passwords(vars(error)["message"])
            raise


app = typer.Typer(
    cls=_PasswordHidingGroup,
    help="RL fine-tuning with the experience buffer at its centre.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="The YAML config file.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="KEY=VALUE...", help="Settings to override, such as trainer.steps=10.")
]
Run = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder, or a buffer's URL.")]
Runs = Annotated[
    list[str], typer.Argument(metavar="RUN...", help="Runs' folders, buffers' URLs, or folders that hold runs.")
]
File = Annotated[Path, typer.Argument(metavar="FILE", help="A .parquet, .jsonl or .csv file.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
Launched = Annotated[bool, typer.Option(hidden=True)]  # set by `rollbook run` for the workers that it starts
FromPython = Annotated[bool, typer.Option(hidden=True)]  # set by `rollbook.train`, which sends the settings on stdin


class Format(enum.StrEnum):
    table = "table"
    csv = "csv"
    json = "json"


class Layout(enum.StrEnum):
    records = "records"
    sft = "sft"
    preference = "preference"


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"rollbook {rollbook.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command("init")
def init_command(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to write to.")] = Path("."),
    source: Annotated[
        Path | None,
        typer.Option("--from", metavar="CONFIG", help="Convert this Trinity-RFT, verl or TRL config or launch script."),
    ] = None,
) -> None:
    """Write a small project that runs as it is: a config, tasks, a reward and an operator for you to edit."""
    from rollbook.cli.init import write_converted, write_starter
    from rollbook.launcher.summary import rollbook_command

    if source:
        formatting.print_lines(write_converted(folder, source))
    else:
        print(f"Wrote {', '.join(write_starter(folder))} to {folder}.")
    print(f"Next: {rollbook_command('check' if source else 'run', folder / 'config.yaml')}")


@app.command("check")
def check_command(config: ConfigFile, overrides: Overrides = None) -> None:
    """Show the first prompt with its trained tokens, the stop tokens, the rows that fit and the memory needed."""
    from rollbook.config import load_config
    from rollbook.launcher.check import check

    formatting.print_lines(check(load_config(config, overrides or [])))


@app.command("run")
def run_command(config: ConfigFile, overrides: Overrides = None, from_python: FromPython = False) -> None:
    """Start the explorers and the trainer as separate processes. If run_dir already holds a run, resume it."""
    from rollbook.api.process import receive_config
    from rollbook.config import load_config
    from rollbook.launcher.supervisor import launch

    raise typer.Exit(launch(receive_config() if from_python else load_config(config, overrides or [])))


@app.command("serve")
def serve_command(
    config: ConfigFile,
    overrides: Overrides = None,
    record_only: Annotated[bool, typer.Option("--record-only", help="Record episodes, and start no trainer.")] = False,
) -> None:
    """Answer agents' calls to the OpenAI and Anthropic APIs, and train on their episodes as rewards arrive."""
    from rollbook.config import load_config
    from rollbook.launcher.serve import serve

    raise typer.Exit(serve(load_config(config, [*(overrides or []), "serve.enabled=true"]), record_only))


@app.command("explore")
def explore_command(config: ConfigFile, overrides: Overrides = None, launched: Launched = False) -> None:
    """Run one explorer, which generates rollouts. Several explorers can work on the same run."""
    from rollbook.launcher.worker_main import run_worker

    raise typer.Exit(run_worker("explorer", config, overrides or [], launched))


@app.command("train")
def train_command(config: ConfigFile, overrides: Overrides = None, launched: Launched = False) -> None:
    """Run only the trainer. Under torchrun, run one of its ranks."""
    from rollbook.launcher.worker_main import run_worker

    raise typer.Exit(run_worker("trainer", config, overrides or [], launched))


@app.command("eval")
def eval_command(
    config: ConfigFile,
    overrides: Overrides = None,
    checkpoint: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The checkpoint to load, such as RUN/checkpoints/step-000030.")
    ] = None,
) -> None:
    """Evaluate model.path, or a checkpoint that was trained from it, on the held-out tasks."""
    from rollbook.config import load_config
    from rollbook.launcher.evaluation import evaluate
    from rollbook.launcher.summary import rollbook_command

    buffer_file = evaluate(load_config(config, overrides or []), checkpoint)
    sql_command([str(buffer_file)], "SELECT name, value FROM metrics ORDER BY name")
    print(f'To see the records: {rollbook_command("sql", buffer_file)} "SELECT * FROM experiences"')


app.command("save")(save_command)


@app.command("sql")
def sql_command(
    run: Runs,
    query: Annotated[
        str,
        typer.Argument(
            help="One SELECT over experiences, training_log, metrics, failures, tasks, task_history, tool_calls, "
            "served_episodes or pending_calls."
        ),
    ],
    format: Annotated[Format, typer.Option(help="The output format.")] = Format.table,
) -> None:
    """Query a run with read-only SQL, also while it is in progress. With several runs, each view has a `run` column."""
    from rollbook.analysis.combined_sql import query_runs
    from rollbook.cli import runs
    from rollbook.launcher import run_dir

    if len(run) > 1 or runs.runs_inside(run[0]):
        with query_runs(runs.find_runs(run), query) as (columns, rows):
            formatting.print_result(format.value, columns, rows)
    else:
        with run_dir.open_readonly(run[0]) as storage, storage.query(query) as (columns, rows):
            formatting.print_result(format.value, columns, rows)


@app.command("status")
def status_command(
    run: Run,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh the status every two seconds.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a run's progress: its step, workers, group counts, dropped groups and throughput."""
    from rollbook.analysis.status import status
    from rollbook.launcher import run_dir

    def render() -> str:
        # The buffer is opened again each time, because a queue is replaced by its saved copy when the run ends.
        with run_dir.open_readonly(run) as storage:
            report = storage.read(status)
        return json.dumps(report) if as_json else escape_control_characters("\n".join(formatting.status_lines(report)))

    _skip_final_garbage_collection()
    if watch:
        formatting.print_repeatedly(render, as_json)
    else:
        print(render())


@app.command("show")
def show_command(
    run: Run, group: Annotated[str, typer.Argument(metavar="GROUP", help="The group's id, such as train:0:0.")]
) -> None:
    """Print a group's episodes turn by turn, and whether each was trained on or dropped."""
    from rollbook.analysis import show
    from rollbook.launcher import run_dir

    _skip_final_garbage_collection()
    with run_dir.open_readonly(run) as storage:
        formatting.print_lines(
            formatting.group_lines(show.describe_group(storage.read(show.read_group_history, group)))
        )


@app.command("doctor")
def doctor_command(run: Run, as_json: AsJson = False) -> None:
    """Check a run for common problems. The exit code is 1 if any of them is serious."""
    from rollbook.analysis import doctor
    from rollbook.launcher import run_dir

    _skip_final_garbage_collection()
    with run_dir.open_readonly(run) as storage:
        results = list(doctor.run_checks(storage))
    findings = sorted((result.finding for result in results if result.finding), key=lambda finding: not finding.serious)
    if as_json:
        print(json.dumps([dataclasses.asdict(finding) for finding in findings], indent=1))
    else:
        formatting.print_lines(formatting.doctor_lines(results, run_dir.without_password(run)))
    raise typer.Exit(1 if any(finding.serious for finding in findings) else 0)


@app.command("view")
def view_command(
    run: Runs, port: Annotated[int, typer.Option(min=0, max=65535, help="The port to use. 0 picks a free one.")] = 8765
) -> None:
    """Serve a web page for browsing a run, or comparing several. It can be reached from this machine only."""
    from rollbook.analysis.viewer import server
    from rollbook.cli.runs import find_runs

    server.serve(find_runs(run), port)


@app.command("compare")
def compare_command(
    first: Annotated[str, typer.Argument(metavar="A", help="The baseline: a run's folder, or a buffer's URL.")],
    second: Annotated[str, typer.Argument(metavar="B", help="The run to compare with it.")],
    step: Annotated[
        int | None,
        typer.Option(min=0, max=2**31 - 1, help="Compare the evaluations at this step, not each run's last."),
    ] = None,
    tasks: Annotated[int, typer.Option(min=0, help="How many to print of the tasks that only one run solves.")] = 10,
    as_json: AsJson = False,
) -> None:
    """Compare two runs: their settings, their metrics, and the held-out tasks that only one of them solves."""
    from rollbook.analysis.compare import compare
    from rollbook.cli.runs import stored_run

    report = compare(stored_run(first), stored_run(second), step, tasks)
    if as_json:
        print(json.dumps(report, indent=1))
    else:
        formatting.print_lines(formatting.comparison_lines(report))


@app.command("apply")
def apply_command(
    run: Run,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="KEY=VALUE...", help="Settings to try, such as explorer.reward=mine.py:reward."),
    ] = None,
    into: Annotated[Path | None, typer.Option(metavar="DIR", help="Write the result to a new buffer in DIR.")] = None,
) -> None:
    """Show how other operators or another reward would change the stored rollouts."""
    from rollbook.launcher import replay, run_dir

    report = replay.rescore_run(run, overrides or [], into)
    formatting.print_lines(formatting.rescore_lines(report, into / run_dir.BUFFER_FILE if into else None))


@app.command("replay")
def replay_command(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The original run's folder.")],
    into: Annotated[Path, typer.Option(metavar="DIR", help="The new run's folder.")],
    overrides: Overrides = None,
    exclude: Annotated[
        str | None, typer.Option(metavar="CONDITION", help="Leave out episodes that meet this SQL on experiences.")
    ] = None,
) -> None:
    """Train a new run on the batches in a run's training log, without generating anything."""
    from rollbook.launcher import replay, run_dir
    from rollbook.launcher.summary import rollbook_command
    from rollbook.launcher.worker_main import run_worker

    config, planner = replay.create_replay(run, into, exclude, overrides or [])
    formatting.print_lines(formatting.replay_lines(planner, exclude is not None))
    config_path = into / run_dir.CONFIG_FILE
    if exit_code := run_worker("trainer", config_path, [], launched=False):
        print(f"To finish the replay: {rollbook_command('train', config_path)}")
        raise typer.Exit(exit_code)
    if config.purpose == "rollouts" and config.eval_sets():  # Evaluation needs an explorer, and a replay starts none.
        print(f"To evaluate it: {rollbook_command('run', config_path)}")
    # The suggested command runs for at least ten more steps.
    steps = max(config.step_limit, planner.log_summary.step + 10) if config.step_limit else "null"
    print(f"To continue the run: {rollbook_command('run', config_path)} trainer.steps={steps}")


@app.command("export")
def export_command(
    run: Run,
    file: File,
    where: Annotated[
        str | None, typer.Option(metavar="CONDITION", help="Export only what meets this SQL on experiences.")
    ] = None,
    layout: Annotated[
        Layout, typer.Option("--as", help="Write whole records, or an SFT or preference dataset that TRL can load.")
    ] = Layout.records,
) -> None:
    """Write a run's stored records to a file."""
    from rollbook.data.export import export
    from rollbook.launcher import run_dir

    with run_dir.open_readonly(run) as storage:
        formatting.print_lines(formatting.export_lines(export(storage, file, layout.value, where), file))


@app.command("import")
def import_command(file: File, run: Run, overrides: Overrides = None) -> None:
    """Add an SFT or preference dataset, or records from `export`, to a buffer. RUN is created if it does not exist."""
    from rollbook.launcher.import_file import import_file

    formatting.print_lines(formatting.import_lines(import_file(file, run, overrides or [], report_dataset=print)))


def _skip_final_garbage_collection() -> None:
    """Speed up a short command. Collecting the imported modules at exit would take a fifth of the time of `status`."""
    atexit.register(gc.freeze)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # A response may hold any character.
    try:
        app()
    except (RollbookError, OSError) as error:
        sys.stderr.write(f"error: {escape_control_characters(hide_passwords(str(error)))}\n")
        sys.stderr.flush()
        sys.stdout.flush()
        # Exit at once, because a stuck thread in the user's code must not keep the process alive.
        os._exit(getattr(error, "exit_code", USER_ERROR))
    except Exception:
        sys.stderr.write(hide_passwords(traceback.format_exc()))
        sys.exit(1)
