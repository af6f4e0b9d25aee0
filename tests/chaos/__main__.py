"""Kill the explorer, the trainer or both at random moments, and check the run's promises every time.

python -m tests.chaos --kills 1000
"""

import argparse
import collections
import itertools
import random
import shutil
import tempfile
import time
from pathlib import Path

from tests import postgres, tiny
from tests.chaos import serving, training

STORAGES = ("sqlite", "postgresql", "file")
SCENARIOS = (*training.SCENARIOS, "serving")
SERVING_KILLS = 40  # in one run. A server has no last step that would end it.


def cases(scenarios):
    """Yield every scenario in every mode on every storage, without end. Any stretch of cases mixes all three."""
    modes = list(training.MODES)
    for turn in itertools.cycle(range(len(modes) * len(STORAGES))):
        for offset, scenario in enumerate(scenarios):
            storage = STORAGES[(turn + offset) % len(STORAGES)]
            if scenario != "serving":
                yield scenario, modes[(turn // len(STORAGES) + offset) % len(modes)], storage
            elif turn % (len(STORAGES) + 1) == 0:  # Serving has one mode, so it takes one turn on each storage.
                yield scenario, "asynchronous", storage


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scenario", action="append", choices=SCENARIOS, help="Run only this one. It may be repeated.")
    options = parser.parse_args()
    rng, start = random.Random(options.seed), time.monotonic()
    kills, traffic = collections.Counter(), collections.Counter()
    scratch = Path(tempfile.mkdtemp(prefix="rollbook-chaos-"))
    print(f"If a run fails, its folder stays in {scratch}.", flush=True)
    model = tiny.save(scratch / "model")
    unbroken_runs = training.UnbrokenRuns(scratch, model)
    with postgres.server() as server:
        for scenario, mode, storage in cases(options.scenario or SCENARIOS):
            if (remaining := options.kills - kills.total()) <= 0:
                break
            folder = Path(tempfile.mkdtemp(dir=scratch))
            urls = {"sqlite": f"sqlite:///{folder}/book.db", "file": f"file://{folder}/book"}
            url = urls.get(storage) or server.new_database()
            if scenario == "serving":
                of_run, counts = serving.survive(folder, model, url, rng, min(remaining, SERVING_KILLS))
                traffic.update(counts)
            else:
                run = training.Run(scenario, mode, seed=options.seed)
                of_run = training.survive(folder, model, url, run, rng, remaining, unbroken_runs)
            kills.update({(scenario, mode, storage, *kind): count for kind, count in of_run.items()})
            shutil.rmtree(folder)
            progress = f"{kills.total()} kills in {time.monotonic() - start:.0f} s"
            print(f"{scenario}, {mode}, {storage}: passed; {progress}", flush=True)
    shutil.rmtree(scratch)
    report(kills, traffic)


def report(kills, traffic):
    for position, heading in enumerate(("scenario", "mode", "storage", "victim", "moment")):
        totals = collections.Counter()
        for kind, count in kills.items():
            totals[kind[position]] += count
        print(f"Kills by {heading}: {', '.join(f'{name} {count}' for name, count in totals.most_common())}.")
    if traffic:
        print(f"Serving: {', '.join(f'{name} {count:,}' for name, count in traffic.items())}.")
    print(f"Nothing was lost or trained twice in {kills.total():,} kills.")


if __name__ == "__main__":
    main()
