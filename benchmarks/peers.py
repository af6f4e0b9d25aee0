"""The virtual environment for the buffer's baselines, which keeps their dependencies out of Rollbook's."""

import subprocess
import sys
from pathlib import Path

from benchmarks.measuring import ROOT

FOLDER = ROOT / ".venv-peers"
TRINITY, STRAW = "0.6.0", "0.1.6"
# Trinity-RFT's own requirements are a whole training stack, so it gets only those that its buffer imports.
FOR_TRINITY = "aiosqlite asyncpg datasets greenlet jsonlines omegaconf ray sortedcontainers sqlalchemy transformers"
INSTALLS = (f"--no-deps trinity-rft=={TRINITY}", f"--no-warn-conflicts straw-queue=={STRAW} torch {FOR_TRINITY}")


def python() -> Path:
    """Return the environment's interpreter, after installing the environment if it is missing or out of date."""
    interpreter, stamp, recipe = FOLDER / "bin" / "python", FOLDER / "recipe.txt", "\n".join(INSTALLS)
    if not stamp.exists() or stamp.read_text() != recipe:
        print(f"installing the peers into {FOLDER} ...", flush=True)
        subprocess.run([sys.executable, "-m", "venv", FOLDER], check=True)
        pip = [interpreter, "-m", "pip", "install", "--quiet", "-c", ROOT / "constraints.txt"]
        for arguments in INSTALLS:
            subprocess.run([*pip, *arguments.split()], check=True)
        stamp.write_text(recipe)
    return interpreter
