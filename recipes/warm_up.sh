#!/usr/bin/env bash
# The command that made recipes/warm-up/, the adapter from which the study starts. docs/study.md says why.
#   bash recipes/warm_up.sh       writes OUT/adapter, of which recipes/warm-up/ is a copy
# Variables: PYTHON, MODEL, DTYPE, RESIZE, OUT, WARM_UP_SCENES, WARM_UP_STEPS
set -euo pipefail
root=$(dirname "$0")/..
out=${OUT:-out/warm-up}
model=${MODEL:-HuggingFaceTB/SmolVLM-256M-Instruct}
source "$root/recipes/common.sh"

run render_scenes.py --out "$out/scenes" --scenes "${WARM_UP_SCENES:-800}" --frames 1 --trajectories 1 --objects 4 5 \
    --questions 4
run recipes/warm_up.py "$out/scenes" "$out/questions.jsonl"
run train_fusion.py --model "$model" --resize "$(one_resize "$model")" --dtype "${DTYPE:-$(fastest_dtype)}" --geometry none \
    --lora --pack --pack-size 0 --data "$out/questions.jsonl" --batch-size 16 --lr 7e-4 --lora-dropout 0 \
    --steps "${WARM_UP_STEPS:-720}" --save-every 120 --workers 0 --out "$out/run"
run recipes/halve_adapter.py "$out/run/final" "$out/adapter"
