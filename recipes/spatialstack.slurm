#!/usr/bin/env bash
# The paper's 32 GPUs. Submit from the repository's root, with its environment active. Submitted again, it resumes.
#SBATCH --job-name=spatialstack
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
set -euo pipefail
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export LAUNCH="torchrun --nnodes $SLURM_NNODES --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint $first:29500 --rdzv-id $SLURM_JOB_ID"
srun --kill-on-bad-exit bash recipes/spatialstack.sh train
srun --kill-on-bad-exit bash recipes/spatialstack.sh score
