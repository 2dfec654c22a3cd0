#!/usr/bin/env bash
# Both methods on a real VLM, small enough for two CPU cores. Run again, it resumes. docs/demo.md says what it shows.
#   bash recipes/demo.sh [OUT]
# Variables: PYTHON, DTYPE, SEED, SCENES, QUESTIONS, STEPS, GEOMETRY, and ROOMS for real scans to answer about too
set -euo pipefail
root=$(dirname "$0")/..
out=${1:-out/demo}
questions=${QUESTIONS:-12} # about each scene; a step takes one scene
source "$root/recipes/common.sh"

# SmolVLM-256M with an adapter that finds two cells of a picture and compares them, and that knows nothing of depth.
model=$(dirname "$0")/pointing
# One cache for every script: each frame goes through the vision tower once.
running=(--cache-dir "$out/cache" --dtype "${DTYPE:-$(fastest_dtype)}" --resize native)
shared=(--data "$out/data" "${running[@]}")
training=(--model "$model" "${shared[@]}" --lora-layers 14-19 --lora-dropout 0 --steps "${STEPS:-40}" --pack
    --pack-size "$questions" --batch-size "$questions" --lr 1e-3 --schedule cosine --warmup 5 --weight-decay 0 --workers 0)
shaping=("${training[@]}" --probe "$out/probe-base" --loss-layers 15-19 --eval-every 0)
# The geometry enters just below the heads that look at a cell, so that every arm starts above the frozen layers.
fusing=("${training[@]}" --lora --geometry "${GEOMETRY:-depth}" --pairs 11:14 --merger-width 2048)

# From a camera among many objects, a cell's place in the picture tells little about which of two is nearer.
run render_scenes.py --out "$out/data" --scenes "${SCENES:-50}" --val-share 0.5 --frames 1 --trajectories 1 --size 256 \
    --camera walk --objects 10 12 --kinds nearer_cell --questions "$questions" --seed "${SEED:-2}"
# SmolVLM has only 8 x 8 tokens a frame, hence the low threshold.
run probe.py layers --model "$model" "${shared[@]}" --threshold 0.1 --out "$out/probe-base"

train_and_ask() { # ARM, then its script and flags
    run "${@:2}" --out "$out/$1"
    run evaluate.py run --model "$out/$1" "${shared[@]}" --benchmark synspat --workers 0 --out "$out/eval-$1"
}
without_geometry() {
    train_and_ask plain train_dirichlet.py "${shaping[@]}" --baseline plain
    train_and_ask dirichlet train_dirichlet.py "${shaping[@]}" --lambda-dir 30
}
with_geometry() {
    train_and_ask fusion train_fusion.py "${fusing[@]}"
    train_and_ask other-scene train_fusion.py "${fusing[@]}" --geometry-control other
}
side_by_side without_geometry with_geometry

if [ -n "${ROOMS:-}" ]; then
    run import_scans.py --layout plain --scans "$ROOMS" --frames 1 --kinds nearer_cell --out "$out/rooms"
    for arm in plain dirichlet fusion; do # the control would need two places
        run evaluate.py run --model "$out/$arm" --data "$out/rooms" "${running[@]}" --benchmark synspat --split all \
            --out "$out/rooms-$arm"
    done
fi
run recipes/demo_report.py "$out" 15-19
