"""Run the programs that build and install Rollbook."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    """Return what a command prints. If it fails, the test shows its output."""
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{command} exited with {result.returncode}:\n{result.stdout}\n{result.stderr}"
    return result.stdout


def pip(*arguments):
    return run(sys.executable, "-m", "pip", "--quiet", *arguments)
