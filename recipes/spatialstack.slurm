#!/usr/bin/env bash
# recipes/spatialstack.sh from `released` on. Run its `download` first, where there is a network. Then submit this from
# the repository's root, with its environment active; any flags go to `train`. Submitted again, it resumes.
#   sbatch recipes/spatialstack.slurm [FLAGS]
# A batch of 64 cannot keep the paper's 32 GPUs busy. For more than these 8, give sbatch --nodes.
#SBATCH --job-name=spatialstack
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
# Fifteen minutes ahead of the time limit every rank gets SIGTERM, finishes its step and saves 62 GB.
#SBATCH --signal=TERM@900
set -euo pipefail
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export MASTER_ADDR=${hosts%%$'\n'*}
export MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000)) # jobs may share a node
export HF_HUB_OFFLINE=${HF_HUB_OFFLINE:-1}

# srun starts the ranks itself, because the torchrun of torch 2.11 kills them 30 seconds after SIGTERM, as they save.
# Some releases of SLURM, 22.05 among them, do not hand --cpus-per-task on to srun.
export LAUNCH="srun --kill-on-bad-exit --cpus-per-task=$SLURM_CPUS_PER_TASK bash recipes/slurm_rank.sh"

bash recipes/spatialstack.sh released
bash recipes/spatialstack.sh train "$@"
bash recipes/spatialstack.sh score
bash recipes/spatialstack.sh table
