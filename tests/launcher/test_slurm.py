"""The Slurm example, with scripts in place of Slurm's commands that show what each task would run."""

import json
import os
import subprocess
import sys

from rollbook.config import load_config
from rollbook.sync import colocation
from tests.manual import ROOT

NOTE = "import json, os, sys; print(json.dumps([os.environ.get('CUDA_VISIBLE_DEVICES'), *sys.argv[1:]]))"
COMMANDS = {
    "scontrol": "seq -f node%g 8",
    "scancel": 'echo cancelled "$1"',
    "hostname": "echo 10.0.0.1 10.1.0.1",
    "srun": 'while [[ $1 == --* ]]; do shift; done; SLURM_LOCALID=3 SLURM_NODEID=2 exec "$@"',
    "rollbook": f'echo "$({sys.executable} -c "{NOTE}" "$@")"',
    "torchrun": 'exec rollbook "$@"',
}


def submit(tmp_path, **commands):
    for name, script in (COMMANDS | commands).items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_NODELIST": "", "SLURM_CPUS_ON_NODE": "96"}
    variables["SLURM_JOB_ID"] = "7"
    command = ["bash", "configs/slurm.sbatch", tmp_path / "a run", "postgresql://rollbook@database/run"]
    return subprocess.run(command, cwd=ROOT, env=variables, check=True, capture_output=True, text=True).stdout


def test_the_job_ends_when_its_explorers_give_up(tmp_path):
    assert submit(tmp_path, rollbook="exit 2", torchrun="exit 0") == "cancelled 7\n"


def test_the_slurm_example_starts_both_workers_with_a_valid_config(tmp_path):
    output = submit(tmp_path)
    (gpus, *explorer), (_, *trainer) = sorted(map(json.loads, output.splitlines()), key=len)
    assert gpus == "6,7" and explorer[0] == "explore"
    assert {"--node-rank=2", "--master-addr=10.0.0.1"} <= set(trainer)
    assert trainer[trainer.index("train") + 1 :] == explorer[1:]
    config = load_config(ROOT / explorer[1], explorer[2:])
    assert (config.run_dir, config.launcher.ranks) == (tmp_path / "a run", 32)
    assert config.sync.method == "nccl" and not colocation.share_a_gpu(config)
