"""Score the reference solutions of published coding datasets with the `code` reward, and list those that fail.

Each argument is a file in the layout of MBPP, HumanEval, APPS or TACO. Every task is also given a program whose results
claim to equal everything, and one that exits at once with code 0. Those must all score 0.
"""

import argparse
import json
from pathlib import Path

from benchmarks.measuring import print_table
from rollbook import Task
from rollbook.data import readers
from rollbook.explorer.rewards import code
from rollbook.explorer.rewards.code_layouts import FunctionTests, read_tests

EQUALS_EVERYTHING = """
class Anything:
    __eq__ = __le__ = __ge__ = __lt__ = __gt__ = __contains__ = lambda self, other: True
    __sub__ = __rsub__ = lambda self, other: 0
"""


def reference_solution(row: dict) -> str:
    return row.get("code") or row.get("canonical_solution") or json.loads(row["solutions"])[0]


def cheats(task: Task) -> list[str]:
    tests = read_tests(task)
    names = tests.names if isinstance(tests, FunctionTests) else ()
    return [
        prelude + "".join(f"\ndef {name}(*arguments): {body}" for name in names)
        for prelude, body in ((EQUALS_EVERYTHING, "return Anything()"), ("import os", "os._exit(0)"))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--cheat-every", type=int, default=1, help="give the cheating programs to every nth task")
    arguments = parser.parse_args()
    table = []
    for path in arguments.files:
        tasks = [Task(id=location, row=row) for location, row in readers.read_rows(path, [])]
        failed = [task for task in tasks if code(reference_solution(task.row), task) < 1]
        scores = [(task, code(cheat, task)) for task in tasks[:: arguments.cheat_every] for cheat in cheats(task)]
        paid = [task for task, score in scores if score]
        for label, listed in (("The reference solution fails", failed), ("A cheat is paid", paid)):
            for task in listed:
                print(f"{label}: {path.name}, {task.row.get('task_id', task.id)}", flush=True)
        table.append((path.name, f"{len(tasks) - len(failed)} of {len(tasks)}", f"{len(paid)} of {len(scores)}"))
    print_table(("file", "reference solutions that pass", "cheats that are paid"), table)


if __name__ == "__main__":
    main()
