#!/bin/bash
# Trains Qwen3-32B on eight nodes with eight 80 GB GPUs each, without Ray. Four nodes train, and four generate.
# Submit it from the repository's root, in an environment with the `vllm`, `postgres` and `datasets` extras:
#
#   sbatch configs/slurm.sbatch /shared/runs/qwen3_32b postgresql://rollbook@database/qwen3_32b
#
# Submit the same command again to resume, for example after the time limit. This script has never run under Slurm.
#SBATCH --job-name=rollbook
#SBATCH --nodes=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
set -euo pipefail

settings=(
  configs/two_nodes.yaml "run_dir=$1" "buffer.url=$2" model.path=Qwen/Qwen3-32B
  launcher.name=local launcher.address=null launcher.ranks=32 launcher.explorers=16
)
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
trainer_nodes=$(IFS=,; echo "${nodes[*]:0:4}")
explorer_nodes=$(IFS=,; echo "${nodes[*]:4}")
MASTER_ADDR=$(hostname -I | cut -d' ' -f1)  # This script runs on the first node, which hosts rank 0.

# Each explorer takes two of its node's GPUs. One that crashes starts again, unless its config was rejected (code 2).
# If all of them give up, the job ends, because the trainer would wait for them until the time limit.
srun --nodes=4 --nodelist="$explorer_nodes" --ntasks-per-node=4 --cpus-per-task=$((SLURM_CPUS_ON_NODE / 4)) \
  --kill-on-bad-exit=0 --wait=0 bash -c '
    export CUDA_VISIBLE_DEVICES=$((2 * SLURM_LOCALID)),$((2 * SLURM_LOCALID + 1))
    for attempt in 1 2 3 4; do
      rollbook explore "$@" && exit
      [ $? = 2 ] && exit 2
    done
    exit 1' explorer "${settings[@]}" || scancel "$SLURM_JOB_ID" &

# If a rank fails, the job ends. The buffer and the checkpoints hold everything that the next job needs.
srun --nodes=4 --nodelist="$trainer_nodes" --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" \
  --kill-on-bad-exit=1 bash -c '
    exec torchrun --nnodes=4 --node-rank="$SLURM_NODEID" --nproc-per-node=8 --master-addr="$0" --master-port=29500 \
      --no-python rollbook train "$@"' "$MASTER_ADDR" "${settings[@]}"
wait  # The explorers end after the last evaluation.
