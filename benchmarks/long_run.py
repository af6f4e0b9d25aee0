"""Whether a step's time and the run's memory stay flat: the last tenth of 1,000 steps against the second tenth.

The model is tiny, so that any growth in the buffer or in either process shows. Memory is the resident size of all.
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
        command += ["trainer.learning_rate=1e-6", "trainer.save_every=50"]  # it barely learns, so the work stays alike
        with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as run:
            for line in run.stderr:
                if (step := re.search(r"step (\d+0)/", line)) and int(step[1]) < steps:
                    memory[int(step[1])] = sum(each.memory_info().rss for each in (run, *run.children(True))) / 1e6
        seconds = {step: 1000 * value for step, value in project.metric("time/step").items()}
    tenths = range(steps // 10, steps // 5), range(steps - steps // 10, steps)
    figures = {
        name: [median(value for step, value in own.items() if step in tenth) for tenth in tenths]
        for name, own in (("milliseconds a step", seconds), ("memory, MB", memory))
    }
    print_table(("", "early", "late"), [(name, *(f"{each:.0f}" for each in pair)) for name, pair in figures.items()])
    print_ratios(Ratio(name, late / early, 1.1, at_most=True) for name, (early, late) in figures.items())


if __name__ == "__main__":
    main()
