#!/usr/bin/env bash
# Both methods on a real VLM, small enough for two CPU cores. Run again, it resumes. docs/demo.md says what it shows.
#   bash recipes/demo.sh [OUT]
# Variables: PYTHON, DTYPE, SCENES, FRAMES, QUESTIONS, STEPS, GEOMETRY, and ROOMS for real scans to answer about too
set -euo pipefail
root=$(dirname "$0")/..
out=${1:-out/demo}
questions=${QUESTIONS:-6} # about each scene; a step takes one scene
source "$root/recipes/common.sh"

# SmolVLM-256M with the study's warm-up adapter, which knows the objects' names and the form of the questions.
model=$(dirname "$0")/warm-up
dtype=${DTYPE:-$(fastest_dtype)}
# One cache for every script: each frame goes through the vision tower once.
running=(--cache-dir "$out/cache" --dtype "$dtype" --resize native)
shared=(--data "$out/data" "${running[@]}")
# SmolVLM has only 8 x 8 tokens a frame, hence the low threshold. Colour and shape span nine directions.
probing=(--threshold 0.15 --basis prototypes --basis-rank 9 --rank-sweep)
training=(--model "$model" "${shared[@]}" --lora-layers 13-19 --steps "${STEPS:-54}" --pack --batch-size "$questions" --lr 1e-3
    --schedule cosine --warmup 5 --weight-decay 0 --workers 0)
shaping=("${training[@]}" --probe "$out/probe-base" --loss-layers 15-19 --eval-every 0)

run render_scenes.py --out "$out/data" --scenes "${SCENES:-90}" --val-share 0.4 --frames "${FRAMES:-1}" \
    --trajectories 1 --objects 4 5 --questions "$questions" --depth --seed 2
run probe.py layers --model "$model" "${shared[@]}" "${probing[@]}" --out "$out/probe-base"

answer() { # ARM
    run evaluate.py run --model "$out/$1" "${shared[@]}" --benchmark synspat --workers 0 --out "$out/eval-$1"
}
train_plain_and_dirichlet() {
    run train_dirichlet.py "${shaping[@]}" --baseline plain --out "$out/plain"
    run train_dirichlet.py "${shaping[@]}" --lambda-dir 30 --out "$out/dirichlet"
}
train_and_ask_fusion() {
    run train_fusion.py "${training[@]}" --lora --geometry "${GEOMETRY:-depth}" --merger-width 1024 --out "$out/fusion"
    answer fusion
}
ask_plain_and_blind() {
    answer plain
    run evaluate.py run --model "$out/plain" --data "$out/data" --dtype "$dtype" --benchmark synspat --blind \
        --batch-size 64 --workers 0 --out "$out/eval-blind"
}
ask_dirichlet() {
    answer dirichlet
}
side_by_side train_plain_and_dirichlet train_and_ask_fusion
side_by_side ask_plain_and_blind ask_dirichlet

if [ -n "${ROOMS:-}" ]; then
    import_rooms "$ROOMS" "$out/rooms"
    arms=(plain dirichlet fusion)
    [ "${GEOMETRY:-depth}" != depth ] || has_depth "$out/rooms" || arms=(plain dirichlet)
    for arm in "${arms[@]}"; do
        run evaluate.py run --model "$out/$arm" --data "$out/rooms" "${running[@]}" --benchmark synspat --split all \
            --out "$out/rooms-$arm"
    done
fi
run recipes/demo_report.py "$out" 15-19
