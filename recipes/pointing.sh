#!/usr/bin/env bash
# The command that made recipes/pointing/, with which SmolVLM-256M finds and compares cells. docs/rooms.md says why.
#   bash recipes/pointing.sh       writes OUT/adapter, of which recipes/pointing/ is a copy
# Variables: PYTHON, DTYPE, OUT
set -euo pipefail
root=$(dirname "$0")/..
out=${OUT:-out/pointing}
source "$root/recipes/common.sh"

training=(--dtype "${DTYPE:-$(fastest_dtype)}" --pack --lora-dropout 0 --workers 0 --cache-dir "$out/cache")

# The trainers word their own questions, so these only set how many a scene gets.
rendering=(--frames 1 --trajectories 1 --objects 6 8 --questions 120 --val-share 0)
run render_scenes.py "${rendering[@]}" --scenes 160 --out "$out/scenes"
run recipes/train_pointing.py --model HuggingFaceTB/SmolVLM-256M-Instruct "${training[@]}" --data "$out/scenes" \
    --pack-size 24 --out "$out/finding"
run recipes/halve_adapter.py "$out/finding/final" "$out/finds"

run render_scenes.py "${rendering[@]}" --scenes 40 --out "$out/few-scenes"
run recipes/train_comparing.py --model "$out/finds" "${training[@]}" --data "$out/few-scenes" --lora-layers 15-23 \
    --pack-size 12 --batch-size 12 --steps 300 --out "$out/comparing"
run recipes/halve_adapter.py "$out/finds" "$out/comparing/final/tuned" "$out/adapter"
