#!/usr/bin/env bash
# One rank of a script under srun, with the variables that torchrun would set. The job sets MASTER_ADDR and MASTER_PORT.
#   srun bash recipes/slurm_rank.sh SCRIPT [FLAGS]
set -euo pipefail
export RANK=$SLURM_PROCID
export LOCAL_RANK=$SLURM_LOCALID
export WORLD_SIZE=$SLURM_NTASKS
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}

# On the node's own disk: by default all nodes would compile into one shared home folder at once.
export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-${SLURM_TMPDIR:-/tmp}/triton-$UID-$SLURM_JOB_ID}
mkdir -p "$TRITON_CACHE_DIR"
exec python "$@"
