#!/usr/bin/env bash
# Both methods on a real pretrained VLM, small enough for two CPU cores. Run again, it resumes.
#   bash recipes/demo.sh [OUT]        variables: PYTHON, SCENES, FRAMES, QUESTIONS, STEPS
set -euo pipefail
root=$(dirname "$0")/..
out=${1:-out/demo}
model=HuggingFaceTB/SmolVLM-256M-Instruct
steps=${STEPS:-10}

run() {
    printf '\n[%d:%02d] %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*"
    "${PYTHON:-python}" "$root/$1" "${@:2}"
}
# One cache for every script: each frame goes through the vision tower once.
shared=(--data "$out/data" --cache-dir "$out/cache")
# SmolVLM has only 8 x 8 tokens a frame, hence the low threshold. Few scenes can support few identity directions.
probing=(--threshold 0.15 --basis-rank 9 --rank-sweep 4 9 23)
training=(--steps "$steps" --batch-size 4 --warmup 2)

run render_scenes.py --out "$out/data" --scenes "${SCENES:-40}" --frames "${FRAMES:-2}" --trajectories 1 \
    --objects 5 8 --questions "${QUESTIONS:-6}"
run probe.py layers --model $model "${shared[@]}" "${probing[@]}" --out "$out/probe-base"
run train_dirichlet.py --model $model "${shared[@]}" "${training[@]}" --probe "$out/probe-base" --lr 5e-4 \
    --lambda-dir 3 --eval-every 0 --out "$out/dirichlet"
run train_fusion.py --model $model "${shared[@]}" "${training[@]}" --geometry facebook/dinov2-small --lora --lr 2e-4 \
    --out "$out/fusion"
run evaluate.py run --model $model "${shared[@]}" --benchmark synspat --out "$out/eval-base"
for arm in dirichlet fusion; do
    run probe.py layers --model "$out/$arm" "${shared[@]}" "${probing[@]}" --out "$out/probe-$arm"
    run evaluate.py run --model "$out/$arm" "${shared[@]}" --benchmark synspat --out "$out/eval-$arm"
done
run recipes/demo_table.py "$out"
