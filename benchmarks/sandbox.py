"""Measure what the sandbox adds to starting a bare interpreter, and what the `code` reward and `python` tool cost.

The cases take turns, and the results are medians. The bare interpreter has `-S`, as the sandbox's does. CPU time
depends less on the machine's load. The kernel reports it only for the cases whose processes exit by themselves.
"""

import argparse
import contextlib
import resource
import subprocess
import sys
import time
from statistics import median

from benchmarks.measuring import Ratio, print_ratios, print_table
from rollbook import Task
from rollbook.explorer.rewards import code
from rollbook.sandbox import run
from rollbook.sandbox.python_tool import Python

ALLOWANCE = 0.030  # seconds over a bare interpreter
ASSERTIONS = Task(answer=[f"assert double({n}) == {2 * n}" for n in range(3)])
PAIRS = Task(answer={"inputs": ["1", "2", "3"], "outputs": ["2", "4", "6"]})


def cpu_time() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    rounds = parser.parse_args().rounds
    with contextlib.closing(Python()) as tool:
        cases = {
            "bare interpreter": lambda: subprocess.run([sys.executable, "-S", "-c", "print(1)"], capture_output=True),
            "sandbox": lambda: run("print(1)"),
            "code reward, 3 assertions": lambda: code("def double(n): return 2 * n", ASSERTIONS),
            "code reward, 3 input and output pairs": lambda: code("print(2 * int(input()))", PAIRS),
            "python tool, a call after the first": lambda: tool.python("1"),
        }
        seconds: dict[str, list[float]] = {name: [] for name in cases}
        cpu_seconds: dict[str, list[float]] = {name: [] for name in cases}
        for _ in range(rounds):
            for name, case in cases.items():
                cpu_before, began = cpu_time(), time.perf_counter()
                case()
                seconds[name].append(time.perf_counter() - began)
                cpu_seconds[name].append(cpu_time() - cpu_before)
    print_table(("", "milliseconds"), [(name, f"{1000 * median(times):.1f}") for name, times in seconds.items()])
    bare, confined = (1000 * median(cpu_seconds[name]) for name in ("bare interpreter", "sandbox"))
    print(f"CPU time: {bare:.1f} ms for the bare interpreter, and {confined:.1f} ms for the sandbox")
    ratio = median(seconds["sandbox"]) / (median(seconds["bare interpreter"]) + ALLOWANCE)
    print_ratios([Ratio("the sandbox's time over a bare interpreter's plus 30 ms", ratio, 1, at_most=True)])


if __name__ == "__main__":
    main()
