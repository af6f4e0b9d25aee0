"""Measure whether step time and memory stay flat, by comparing the last tenth of 1,000 steps with the second tenth.

The model is tiny, so that any growth in the buffer or in a worker shows. Memory is the total resident size of the run's
processes. `time/train` covers the same work at every step, so it shows how much the machine's own speed has varied.
"""

import argparse
import re
import subprocess
import sys
from statistics import median

import psutil

from benchmarks.measuring import Ratio, print_ratios, print_table, scratch


def main() -> None:
    from tests import tiny
    from tests.project import Project

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    steps, memory = parser.parse_args().steps, {}
    with scratch() as folder, Project(folder, tiny.save(folder / "model")) as project:
        command = [sys.executable, "-m", "rollbook.cli", "run", project.config, f"trainer.steps={steps}"]
        command += ["trainer.learning_rate=1e-6", "trainer.save_every=50"]  # This keeps the work constant.
        with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as run:
            for line in run.stderr:
                if (step := re.search(r"step (\d+0)/", line)) and int(step[1]) < steps:
                    memory[int(step[1])] = (
                        sum(process.memory_info().rss for process in (run, *run.children(True))) / 1e6
                    )
        series = {
            f"{name}, ms": {step: 1000 * value for step, value in project.metric(name).items()}
            for name in ("time/step", "time/train")
        }
    tenths = [range(start, start + steps // 10) for start in range(0, steps, steps // 10)]
    medians = {
        name: [median(value for step, value in values.items() if step in tenth) for tenth in tenths]
        for name, values in (series | {"memory, MB": memory}).items()
    }
    rows = [(name, *(f"{value:.0f}" for value in values)) for name, values in medians.items()]
    print_table(("from step", *(str(tenth.start) for tenth in tenths)), rows)
    print_ratios(Ratio(name, values[-1] / values[1], 1.1, at_most=True) for name, values in medians.items())


if __name__ == "__main__":
    main()
