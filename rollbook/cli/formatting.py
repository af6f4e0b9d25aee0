"""The text that the commands print.

Text from a model or a user is escaped in every format, so that neither a terminal nor a spreadsheet executes it.
"""

import contextlib
import csv
import decimal
import json
import math
import shlex
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollbook.utils.rounding import same_reward
from rollbook.utils.text import escape_control_characters

if TYPE_CHECKING:
    from rollbook.analysis.doctor.context import Finding
    from rollbook.analysis.replay import ReplayPlanner
    from rollbook.analysis.rescore import RescoreReport
    from rollbook.data.export import ExportReport
    from rollbook.launcher.import_file import ImportReport

MAX_TABLE_ROWS = 1000
WATCH_SECONDS = 2.0


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(Text(escape_control_characters(column)), overflow="fold")
    for number, row in enumerate(rows):
        if number == MAX_TABLE_ROWS:
            print(f"The table stops at {MAX_TABLE_ROWS:,} rows. Use --format csv or json for all.", file=sys.stderr)
            break
        table.add_row(*(Text(escape_control_characters(_format_cell(_json_value(value)))) for value in row))
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


def print_csv(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    writer = csv.writer(sys.stdout)
    writer.writerow(map(_escape_formula, columns))
    writer.writerows([_escape_formula(_json_value(value)) for value in row] for row in rows)


def print_json(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Stream the rows as a JSON array. A repeated column name gets its position as a suffix."""
    keys = [f"{name}_{index + 1}" if name in columns[:index] else name for index, name in enumerate(columns)]
    separator = "["
    for row in rows:
        print(separator, json.dumps(dict(zip(keys, map(_json_value, row), strict=True))), sep="\n", end="")
        separator = ","
    print("[]" if separator == "[" else "\n]")


PRINTERS = {"table": print_table, "csv": print_csv, "json": print_json}


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(escape_control_characters(line))


def print_repeatedly(render: Callable[[], str], as_json: bool) -> None:
    """Print the result of `render` again and again, until Ctrl-C."""
    from rich.console import Console

    console = Console()
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            text = render()
            if not as_json:
                console.clear()  # This does nothing unless the output is a terminal.
            print(text, end="\n" if as_json else "\n\n", flush=True)
            time.sleep(WATCH_SECONDS)


def status_lines(status: Mapping[str, Any]) -> Iterator[str]:
    total = f" of {status['steps']:,}" if status["steps"] else ""
    halt_reason = f": {status['halted']}" if status["halted"] else ""
    yield f"step      {status['step']:,}{total}, {status['state']}{halt_reason}"
    yield f"versions  {_join_items(status['versions'], '{name} {value}')}"
    for worker in status["workers"]:
        activity = worker["doing"] if worker["alive"] else f"dead; it was {worker['doing']}"
        if worker["silent_seconds"] > 10:
            activity += f", silent for {worker['silent_seconds']:.0f} s"
        yield f"{worker['role']:9} process {worker['pid']} on {worker['host']}: {activity}"
    if not status["workers"]:
        yield "workers   none"
    group_counts = {state: count for state, count in status["groups"].items() if count}
    yield f"groups    {_join_items(group_counts, '{value:,} {name}')}"
    yield f"drops     {_join_items(status['drops'], '{value:,} by {name}')}"
    yield f"tokens/s  {_join_items(status['tokens_per_second'], '{value:,.0f} {name}')}"


def group_lines(group: Mapping[str, Any]) -> Iterator[str]:
    dropped_by = f" by {group['dropped_by']}" if group["dropped_by"] else ""
    steps = f"; used in step {', '.join(map(str, group['steps']))}" if group["steps"] else ""
    task = f"; task {group['task_id']}" if group["task_id"] else ""
    yield f"group {group['id']}: {group['state']}{dropped_by}{steps}{task}"
    previous_prompt = None
    for episode in group["episodes"]:
        reward = "no reward" if episode["reward"] is None else f"reward {_format_cell(episode['reward'])}"
        if not same_reward(episode["raw_reward"], episode["reward"]):
            raw_reward = "no reward" if episode["raw_reward"] is None else _format_cell(episode["raw_reward"])
            reward += f" (before operators: {raw_reward})"
        yield f"\nepisode {episode['id']}: {reward}"
        for number, turn in enumerate(episode["turns"]):
            yield from _turn_lines(turn, hide_prompt=number == 0 and turn["prompt"] == previous_prompt)
        previous_prompt = episode["turns"][0]["prompt"]


def _turn_lines(turn: Mapping[str, Any], hide_prompt: bool) -> Iterator[str]:
    ending = turn["finish_reason"] + (f" ({turn['stop_reason']})" if turn["stop_reason"] else "")
    notes = [f"truncated, {turn['truncate_status']}: {ending}" if turn["truncate_status"] else ending]
    if turn["policy_version"] is not None:
        notes.append(f"version {turn['policy_version']}")
    spans = " ".join(f"[{start}:{end}]" for start, end in turn["spans"])
    trained_tokens = sum(end - start for start, end in turn["spans"])
    notes.append(f"trains {trained_tokens} of {turn['sampled']} sampled tokens {spans}".strip())
    if turn["dropped_by"]:
        notes.append(f"dropped by {turn['dropped_by']}")
    for use in turn["uses"]:
        advantage = "" if use["advantage"] is None else f" with advantage {use['advantage']:+.3f}"
        notes.append(("used" if use["step"] is None else f"step {use['step']}") + advantage)
    yield f"  turn {turn['turn']}: {'; '.join(notes)}"
    yield from _quote("prompt", "" if hide_prompt else turn["prompt"])
    yield from _quote("inputs", ", ".join(f"{name} {layout}" for name, layout in turn["inputs"].items()))
    yield from _quote("response", turn["response"])
    for call in turn["tool_calls"]:
        yield from _quote("tool", f"{call.get('name')}({_json(call.get('arguments'))}) -> {_json(call.get('result'))}")
    yield from _quote("info", _json(turn["info"]) if turn["info"] else "")


def _quote(label: str, text: str) -> Iterator[str]:
    """Put each line of `text` behind a bar, so that a model's output cannot be mistaken for Rollbook's."""
    for number, line in enumerate(text.split("\n") if text else ()):
        yield f"    {'' if number else label:8} | {line}"


def finding_lines(findings: Sequence["Finding"], check_count: int, run: str) -> Iterator[str]:
    for finding in findings:
        yield f"{'SERIOUS' if finding.serious else 'warning'} {finding.check}: {finding.summary}"
        for example in finding.examples:
            cells = (repr(value) if isinstance(value, str) else _format_cell(value) for value in example.values())
            yield "    " + "  ".join(f"{name}={cell}" for name, cell in zip(example, cells, strict=True))
        yield f"  Fix: {finding.help}"
        yield f'  List all: rollbook sql {shlex.quote(run)} "{finding.sql}"\n'
    serious = sum(finding.serious for finding in findings)
    yield f"{check_count} checks: {serious} serious, {len(findings) - serious} warning(s)."


def rescore_lines(report: "RescoreReport", new_buffer: Path | None) -> Iterator[str]:
    yield f"Changes to the {report.records:,} training records in {report.groups:,} stored groups:"
    for change, count in report.counts.items():
        reasons = f" ({_join_items(report.reasons, '{value:,} by {name}')})" if change == "dropped" and count else ""
        yield f"{count:>9,} {change}{reasons}"
        yield from (f"{'':12}{example}" for example in report.examples[change])
    yield f"Groups that can train: {report.trainable_before:,} before, {report.trainable_after:,} after."
    yield f"Wrote {new_buffer}." if new_buffer else "This was a dry run. --into DIR writes the result as a new buffer."


def replay_lines(planner: "ReplayPlanner", has_exclude: bool) -> Iterator[str]:
    last_step = planner.log_summary.step
    if has_exclude:
        yield f"--exclude removes {planner.excluded_records:,} record(s) that were trained on or could have been."
    yield (
        f"Step {planner.last_valid_step + 1} is the first to change."
        if planner.last_valid_step < last_step
        else "No step changes."
    )
    if planner.skipped_steps:
        yield f"{planner.skipped_steps:,} step(s) have nothing left to train on, and leave the weights as they are."
    origin = f"the checkpoint of step {planner.start_step}" if planner.start_step else "the base model"
    if planner.start_step < last_step:
        yield f"Training steps {planner.start_step + 1} to {last_step} from {origin}."
    else:
        yield f"No step needs training, so the new run takes {origin}."


def export_lines(report: "ExportReport", path: Path) -> Iterator[str]:
    yield f"Wrote {report.rows:,} row(s) to {path}."
    if report.left_out:
        yield f"Left out: {_join_items(report.left_out, '{value:,} {name}')}."
    if report.escaped_cells:
        yield f"{report.escaped_cells:,} texts gained an apostrophe so that no spreadsheet runs them. JSONL is exact."


def import_lines(report: "ImportReport") -> Iterator[str]:
    if report.too_long:
        too_long = f"{report.too_long:,} row(s) are longer than {report.max_tokens:,} tokens."
        yield f"{too_long} They are stored whole, but will not be trained on."
    existing = report.groups - report.new_groups
    note = f" {existing:,} were there already, and are unchanged." if existing else ""
    yield f"Stored {report.new_groups:,} group(s).{note}"


def _json_value(value: object) -> object:
    """Convert a value from the database to a type that JSON can represent."""
    if isinstance(value, decimal.Decimal):
        value = int(value) if value.as_tuple().exponent == 0 else float(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, bytes):
        return value.hex()
    return value if value is None or isinstance(value, int | str) else str(value)


def _format_cell(value: object) -> str:
    if value is None:
        return "NULL"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _escape_formula(value: object) -> object:
    """Put an apostrophe before text that a spreadsheet would otherwise run as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n")) else value


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _join_items(values: Mapping[str, object], template: str) -> str:
    """Format each name and value with `template`, skipping None values, and join the results with commas."""
    parts = [template.format(name=name, value=value) for name, value in values.items() if value is not None]
    return ", ".join(parts) or "none"
