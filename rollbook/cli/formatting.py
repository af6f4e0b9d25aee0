"""What the commands on a stored run print. Each function yields lines, which `emit` makes safe.

Query results on the terminal. What a model or a user wrote stays text in each format.
"""

import csv
import decimal
import json
import math
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rollbook.utils.rounding import same_reward
from rollbook.utils.text import escape_control_characters

if TYPE_CHECKING:
    from rollbook.analysis.doctor.context import Finding
    from rollbook.analysis.replay import ReplayPlanner
    from rollbook.analysis.rescore import RescoreReport
    from rollbook.data.export import Exported

MAX_TABLE_ROWS = 1000


def print_table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(Text(escape_control_characters(column)), overflow="fold")
    for number, row in enumerate(rows):
        if number == MAX_TABLE_ROWS:
            print(f"The table stops at {MAX_TABLE_ROWS:,} rows. --format csv or json gives all.", file=sys.stderr)
            break
        table.add_row(*(Text(escape_control_characters(format_cell(json_value(value)))) for value in row))
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


def print_csv(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    writer = csv.writer(sys.stdout)
    writer.writerow(map(_no_formula, columns))
    writer.writerows([_no_formula(json_value(value)) for value in row] for row in rows)


def print_json(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    names = [name if name not in columns[:at] else f"{name}_{at + 1}" for at, name in enumerate(columns)]
    opening = "["
    for row in rows:
        print(opening, json.dumps(dict(zip(names, map(json_value, row), strict=True))), sep="\n", end="")
        opening = ","
    print("[]" if opening == "[" else "\n]")


def json_value(value: Any) -> Any:
    """A database's value as one that JSON has."""
    if isinstance(value, decimal.Decimal):
        value = int(value) if value.as_tuple().exponent == 0 else float(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, bytes):
        return value.hex()
    return value if value is None or isinstance(value, int | str) else str(value)


def format_cell(value: Any) -> str:
    return "NULL" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def _no_formula(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n")) else value


PRINTERS = {"table": print_table, "csv": print_csv, "json": print_json}


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(escape_control_characters(line))


def status_lines(now: Mapping[str, Any]) -> Iterator[str]:
    planned = f" of {now['steps']:,}" if now["steps"] else ""
    yield f"step      {now['step']:,}{planned}, {now['state']}" + (f": {now['halted']}" if now["halted"] else "")
    yield f"versions  {_listed(now['versions'], '{name} {value}')}"
    for worker in now["workers"]:
        notes = [worker["doing"] if worker["alive"] else f"dead; it was {worker['doing']}"]
        if worker["silent_seconds"] > 10:
            notes.append(f"silent for {worker['silent_seconds']:.0f} s")
        yield f"{worker['role']:9} process {worker['pid']} on {worker['host']}: {', '.join(notes)}"
    if not now["workers"]:
        yield "workers   none"
    yield f"groups    {_listed({name: count or None for name, count in now['groups'].items()}, '{value:,} {name}')}"
    yield f"drops     {_listed(now['drops'], '{value:,} by {name}')}"
    yield f"tokens/s  {_listed(now['tokens_per_second'], '{value:,.0f} {name}')}"


def group_lines(told: Mapping[str, Any]) -> Iterator[str]:
    fate = f" by {told['dropped_by']}" if told["dropped_by"] else ""
    steps = f"; used in step {', '.join(map(str, told['steps']))}" if told["steps"] else ""
    task = f"; task {told['task_id']}" if told["task_id"] else ""
    yield f"group {told['id']}: {told['state']}{fate}{steps}{task}"
    opening = None
    for episode in told["episodes"]:
        reward = _reward(episode["reward"])
        if not same_reward(episode["raw_reward"], episode["reward"]):
            reward += f" (before operators: {_reward(episode['raw_reward'])})"
        yield f"\nepisode {episode['id']}: reward {reward}"
        for number, turn in enumerate(episode["turns"]):
            yield from _turn(turn, same_prompt=not number and turn["prompt"] == opening)
        opening = episode["turns"][0]["prompt"]


def finding_lines(found: Sequence["Finding"], checks: int, run: str) -> Iterator[str]:
    for finding in found:
        yield f"{'SERIOUS' if finding.serious else 'warning'} {finding.check}: {finding.summary}"
        for example in finding.examples:
            shown = (repr(value) if isinstance(value, str) else format_cell(value) for value in example.values())
            yield "    " + "  ".join(f"{name}={text}" for name, text in zip(example, shown, strict=True))
        yield f"  Helps: {finding.help}"
        yield f'  List all: rollbook sql {shlex.quote(run)} "{finding.sql}"\n'
    serious = sum(finding.serious for finding in found)
    yield f"{checks} checks: {serious} serious, {len(found) - serious} warning(s)."


def rescore_lines(result: "RescoreReport") -> Iterator[str]:
    yield f"Of {result.records:,} training records in {result.groups:,} groups, against what the run stored:"
    for change, count in result.counts.items():
        reasons = f" ({_listed(result.reasons, '{value:,} by {name}')})" if change == "dropped" and count else ""
        yield f"{count:>9,} {change}{reasons}"
        yield from (f"{'':12}{example}" for example in result.examples[change])
    yield f"Groups that can train: {result.trainable_before:,} before, {result.trainable_after:,} after."


def replay_lines(made: "ReplayPlanner", excludes: bool) -> Iterator[str]:
    last = made.outline.step
    if excludes:
        yield f"--exclude takes out {made.excluded:,} record(s) that trained or could train."
    yield f"Step {made.valid + 1} is the first to change." if made.valid < last else "No step changes."
    if made.skipped:
        yield f"{made.skipped:,} step(s) have nothing left to train on, and leave the weights as they are."
    origin = f"the checkpoint of step {made.start}" if made.start else "the base model"
    yield f"Training steps {made.start + 1} to {last} from {origin}." if made.start < last else f"Taking {origin}."


def export_lines(done: "Exported", path: object) -> Iterator[str]:
    yield f"Wrote {done.rows:,} row(s) to {path}."
    if done.left_out:
        yield f"Left out: {_listed(done.left_out, '{value:,} {name}')}."
    if done.guarded:
        yield f"{done.guarded:,} texts gained an apostrophe, so that no spreadsheet runs them. JSON Lines is exact."


def _turn(turn: Mapping[str, Any], same_prompt: bool) -> Iterator[str]:
    ending = turn["finish_reason"] + (f" ({turn['stop_reason']})" if turn["stop_reason"] else "")
    notes = [f"CUT OFF, {turn['truncate_status']}: {ending}" if turn["truncate_status"] else ending]
    if turn["policy_version"] is not None:
        notes.append(f"version {turn['policy_version']}")
    spans = " ".join(f"[{start}:{end}]" for start, end in turn["spans"])
    trained = sum(end - start for start, end in turn["spans"])
    notes.append(f"trains {trained} of {turn['sampled']} sampled tokens {spans}".strip())
    if turn["dropped_by"]:
        notes.append(f"dropped by {turn['dropped_by']}")
    for use in turn["uses"]:
        advantage = "" if use["advantage"] is None else f" with advantage {use['advantage']:+.3f}"
        notes.append(("used" if use["step"] is None else f"step {use['step']}") + advantage)
    yield f"  turn {turn['turn']}: {'; '.join(notes)}"
    yield from _text("prompt", "" if same_prompt else turn["prompt"])
    yield from _text("inputs", ", ".join(f"{name} {layout}" for name, layout in turn["inputs"].items()))
    yield from _text("reply", turn["response"])
    for call in turn["tool_calls"]:
        yield from _text("tool", f"{call.get('name')}({_json(call.get('arguments'))}) -> {_json(call.get('result'))}")
    yield from _text("info", _json(turn["info"]) if turn["info"] else "")


def _text(label: str, text: str) -> Iterator[str]:
    """Behind a bar, so that no line of a model's can pass for one of ours."""
    for number, line in enumerate(text.split("\n") if text else ()):
        yield f"    {'' if number else label:6} | {line}"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _reward(value: float | None) -> str:
    return "not judged" if value is None else format_cell(value)


def _listed(values: Mapping[str, Any], form: str) -> str:
    parts = [form.format(name=name, value=value) for name, value in values.items() if value is not None]
    return ", ".join(parts) or "none"
