#!/usr/bin/env bash
# The command that made recipes/pointing/, the adapter with which SmolVLM-256M finds a cell. docs/rooms.md says why.
#   bash recipes/pointing.sh       writes OUT/adapter, of which recipes/pointing/ is a copy
# Variables: PYTHON, DTYPE, OUT
set -euo pipefail
root=$(dirname "$0")/..
out=${OUT:-out/pointing}
source "$root/recipes/common.sh"

# The trainer words its own questions, so these only set how many a scene gets.
run render_scenes.py --out "$out/scenes" --scenes 160 --frames 1 --trajectories 1 --objects 6 8 --questions 120 \
    --val-share 0
run recipes/train_pointing.py --model HuggingFaceTB/SmolVLM-256M-Instruct --dtype "${DTYPE:-$(fastest_dtype)}" \
    --data "$out/scenes" --pack --pack-size 24 --lora-dropout 0 --workers 0 --cache-dir "$out/cache" --out "$out/run"
run recipes/halve_adapter.py "$out/run/final" "$out/adapter"
