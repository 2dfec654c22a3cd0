#!/usr/bin/env bash
# The paper's 32 GPUs. Submit from the repository's root, with its environment active. Submitted again, it resumes.
#SBATCH --job-name=spatialstack
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
# Fifteen minutes ahead of the time limit every rank gets SIGTERM, finishes its step and saves 62 GB.
#SBATCH --signal=TERM@900
set -euo pipefail
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export LAUNCH="torchrun --nnodes $SLURM_NNODES --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint $first:29500 --rdzv-id $SLURM_JOB_ID"
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=840 # torchrun's --shutdown-timeout: by default it kills the ranks after 30 seconds
srun --kill-on-bad-exit bash recipes/spatialstack.sh train
srun --kill-on-bad-exit bash recipes/spatialstack.sh score
