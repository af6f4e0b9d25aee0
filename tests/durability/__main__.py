"""Cut the power at every sync of a run, in every way, and check what is left. Resume the run after some of the cuts.

python -m tests.durability --resumes 50
"""

import argparse
import random
import tempfile
from pathlib import Path

from tests import tiny
from tests.durability.recorded_run import SETUPS, RecordedRun
from tests.project import Project


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resumes", type=int, default=50, help="for each storage")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="rollbook-power-") as scratch:
        model = tiny.save(Path(scratch, "model"))
        for storage in SETUPS:
            with Project(Path(scratch, storage), model) as project:
                run = RecordedRun(project, storage)
                run.disk.check(run.check_files, cuts := run.disk.cuts())
                print(f"{storage}: {len(cuts)} cuts at {len(run.disk.points)} points lost nothing.", flush=True)
                resumed = random.Random(options.seed).sample(cuts, min(options.resumes, len(cuts)))
                run.disk.check(run.check_resume, resumed)
                print(f"{storage}: {len(resumed)} resumed runs reached the unbroken run's weights.", flush=True)


if __name__ == "__main__":
    main()
