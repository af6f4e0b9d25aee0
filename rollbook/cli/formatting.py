"""The text that the commands print.

Text from a model or a user is escaped in every format, so that neither a terminal nor a spreadsheet executes it.
"""

import contextlib
import json
import shlex
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollbook.analysis.result_files import WRITERS, Rows, json_value
from rollbook.utils.rounding import same_reward
from rollbook.utils.text import escape_control_characters

if TYPE_CHECKING:
    from rollbook.analysis.doctor import CheckResult
    from rollbook.analysis.replay import ReplayPlanner
    from rollbook.analysis.rescore import RescoreReport
    from rollbook.data.export import ExportReport
    from rollbook.launcher.import_file import ImportReport

MAX_TABLE_ROWS = 1000
WATCH_SECONDS = 2.0


def print_result(format: str, columns: Sequence[str], rows: Rows) -> None:
    if format == "table":
        print_table(columns, rows)
    elif format == "csv" and sys.stdout.isatty():  # A file or a pipe gets the exact text.
        escaped = ([escape_control_characters(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
        WRITERS[format](sys.stdout, columns, escaped)
    else:
        WRITERS[format](sys.stdout, columns, rows)


def print_table(columns: Sequence[str], rows: Rows) -> None:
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
        table.add_row(*(Text(escape_control_characters(_format_cell(json_value(value)))) for value in row))
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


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
    if any(status["episodes_waiting_for"].values()):
        yield f"episodes  {_join_items(status['episodes_waiting_for'], '{value:,} waiting for a {name}')}"
    group_counts = {state: count for state, count in status["groups"].items() if count}
    yield f"groups    {_join_items(group_counts, '{value:,} {name}')}"
    yield f"drops     {_join_items(status['drops'], '{value:,} by {name}')}"
    yield f"tokens/s  {_join_items(status['tokens_per_second'], '{value:,.0f} {name}')}"
    for change in status["setting_changes"]:
        old, new = json.dumps(change["old"]), json.dumps(change["new"])
        yield f"changed   {change['key']} from {old} to {new} at step {change['step']:,}"


def group_lines(group: Mapping[str, Any]) -> Iterator[str]:
    dropped_by = f" by {group['dropped_by']}" if group["dropped_by"] else ""
    steps = f"; used in step {', '.join(map(str, group['steps']))}" if group["steps"] else ""
    task = f"; task {group['task_id']}" if group["task_id"] else ""
    yield f"group {group['id']}: {group['state']}{dropped_by}{steps}{task}"
    yield from _quote("dropped", group["drop_explanation"] or "")
    yield from _quote("answer", group["answer"] or "")
    for failure in group["failures"]:
        yield f"\n{failure['episodes']:,} episode(s) failed in the {failure['stage']}:"
        yield from _quote("error", failure["error"])
        yield from _quote("trace", failure["traceback"].rstrip())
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


def doctor_lines(results: Sequence["CheckResult"], run: str) -> Iterator[str]:
    findings = sorted((result.finding for result in results if result.finding), key=lambda finding: not finding.serious)
    for finding in findings:
        yield f"{'SERIOUS' if finding.serious else 'warning'} {finding.check}: {finding.summary}"
        for example in finding.examples:
            cells = (repr(value) if isinstance(value, str) else _format_cell(value) for value in example.values())
            yield "    " + "  ".join(f"{name}={cell}" for name, cell in zip(example, cells, strict=True))
        yield f"  Fix: {finding.help}"
        yield f'  List all: rollbook sql {shlex.quote(run)} "{finding.sql}"\n'
    passed = [result.check for result in results if not result.finding and not result.lacks]
    skipped = [f"{result.check} (no {result.lacks})" for result in results if result.lacks]
    if len(skipped) == len(results):
        yield "Nothing was checked, because the run has stored no episodes or steps."
        return
    if passed:
        yield f"Passed: {', '.join(passed)}."
    if skipped:
        yield f"Not checked: {', '.join(skipped)}."
    serious = sum(finding.serious for finding in findings)
    yield f"{len(results) - len(skipped)} checks: {serious} serious, {len(findings) - serious} warning(s)."


def comparison_lines(report: Mapping[str, Any]) -> Iterator[str]:
    yield f"A: {report['runs'][0]}\nB: {report['runs'][1]}\n"
    if report["settings"] is None:
        yield "The settings cannot be compared, because a buffer without a run folder has none."
    else:
        yield "Settings that differ:" if report["settings"] else "The settings are the same."
        for key, (first, second) in report["settings"].items():
            yield f"  {key}: A {first or 'not set'}, B {second or 'not set'}"
    yield "\nLatest metrics:" if report["metrics"] else "\nNeither run has metrics."
    for name, points in report["metrics"].items():
        cells = [f"{_format_cell(point['value'])} at step {point['step']}" if point else "none" for point in points]
        yield f"  {name:24} A {cells[0]:26} B {cells[1]}"
    yield ""
    if report["held_out"]:
        yield from _held_out_lines(report["held_out"])
    else:
        yield "Held-out tasks cannot be compared until both runs have an evaluation."


def _held_out_lines(held_out: Mapping[str, Any]) -> Iterator[str]:
    steps, unpaired, solved = held_out["steps"], held_out["unpaired"], held_out["solved"]
    yield f"{held_out['tasks']:,} held-out task(s) in common, with A at step {steps[0]} and B at step {steps[1]}:"
    if any(unpaired):
        yield f"  Left out: {unpaired[0]:,} of A and {unpaired[1]:,} of B, which the other lacks or words differently."
    if not held_out["tasks"]:
        return
    yield f"  reward  A {_format_cell(held_out['reward'][0])}, B {_format_cell(held_out['reward'][1])}"
    pass_rewards = " and ".join(map(_format_cell, dict.fromkeys(held_out["pass_reward"])))
    yield f"  solved  A {solved[0]:,}, B {solved[1]:,}, with a reward of at least {pass_rewards}"
    verdict = "there is no interval, because it is the same on every task"
    if interval := held_out["interval"]:
        conclusion = "includes" if interval[0] <= 0 <= interval[1] else "excludes"
        verdict = f"95% paired interval {interval[0]:+.3g} to {interval[1]:+.3g}, which {conclusion} 0"
    yield f"  B - A   {held_out['difference']:+.3g}; {verdict}"
    for label, episodes in zip("AB", held_out["episodes"], strict=True):
        if episodes["truncated"] or episodes["failed"]:
            endings = f"{episodes['truncated']:,} truncated, {episodes['failed']:,} failed or without a reward"
            yield f"  {label} has {episodes['total']:,} episode(s): {endings}. These count against it."
    for label, count, tasks in zip("AB", held_out["solved_only"], held_out["examples"], strict=True):
        limit = f" These are the first {len(tasks):,}; --tasks sets how many." if 0 < len(tasks) < count else ""
        yield f"\nOnly {label} solves {count:,} task(s).{limit}"
        for task in tasks:
            yield f"  task {task['task_id']}"
            yield from _quote("prompt", task["prompt"] or "")
            yield from _quote("answer", task["answer"] or "")
            for run_label, episode in zip("AB", task["episodes"], strict=True):
                outcome = f"[reward {_format_cell(episode['reward'])}, {episode['ending']}]"
                yield from _quote(run_label, f"{outcome} {episode['response']}")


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


def _format_cell(value: object) -> str:
    if value is None:
        return "NULL"
    if not isinstance(value, float):
        return str(value)
    return f"{value:.12g}" if float(f"{value:.6g}").is_integer() else f"{value:.6g}"  # 0.9999999 is not 1.


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _join_items(values: Mapping[str, object], template: str) -> str:
    """Format each name and value with `template`, skipping None values, and join the results with commas."""
    parts = [template.format(name=name, value=value) for name, value in values.items() if value is not None]
    return ", ".join(parts) or "none"
