#!/usr/bin/env bash
# Real scans from end to end: import, probe, train with the Dirichlet loss and with fusion, probe again, and evaluate.
# The defaults suit a few hundred RGB-D photos on two CPU cores. Run again, it resumes. docs/rooms.md has its results.
#   bash recipes/rooms.sh SCANS [OUT]
# Variables: PYTHON, LAYOUT, MODEL, GEOMETRY, DTYPE, RESIZE, LAYERS, LOSS_LAYERS, STEPS
set -euo pipefail
root=$(dirname "$0")/..
scans=${1:?give the scans: for the plain layout a JSON Lines file, else a folder}
out=${2:-out/rooms}
base=${MODEL:-HuggingFaceTB/SmolVLM-256M-Instruct}
loss_layers=${LOSS_LAYERS:-15-19}
source "$root/recipes/common.sh"

# One cache for every script: each frame goes through the vision tower once.
shared=(--data "$out/data" --cache-dir "$out/cache" --dtype "${DTYPE:-auto}" --resize "$(one_resize "$base")")

probe_objects() { # NAME, MODEL. SmolVLM has only 8 x 8 tokens a frame, hence the low threshold.
    run probe.py layers --model "$2" "${shared[@]}" --split val --rank-sweep --threshold 0.15 --out "$out/$1/objects"
}
probe_tokens() { # NAME, MODEL
    run probe.py layers --model "$2" "${shared[@]}" --split val --rank-sweep --pool tokens --out "$out/$1/tokens"
}
score() { # NAME, MODEL, then flags
    run evaluate.py run --model "$2" "${shared[@]}" --benchmark synspat "${@:3}" --out "$out/$1/answers"
}

run import_scans.py --layout "${LAYOUT:-plain}" --scans "$scans" --val-share 0.3 --out "$out/data"
probe_objects base "$base"
probe_tokens base "$base"
score base "$base"

# Every arm trains the same adapters for as many steps, so that each differs from plain LoRA in one thing.
training=(--model "$base" "${shared[@]}" --lora-layers "${LAYERS:-13-21}" --steps "${STEPS:-160}" --batch-size 4)
training+=(--lr 5e-4 --warmup 10 --schedule constant --weight-decay 0 --micro-batch 4)
shaping=("${training[@]}" --loss-layers "$loss_layers" --lambda-dir 3 --eval-every 0)
run train_dirichlet.py "${shaping[@]}" --probe "$out/base/objects" --baseline plain --out "$out/plain/run"
run train_dirichlet.py "${shaping[@]}" --probe "$out/base/objects" --out "$out/on-objects/run"
run train_dirichlet.py "${shaping[@]}" --probe "$out/base/tokens" --out "$out/on-tokens/run"
run train_fusion.py "${training[@]}" --lora --geometry "${GEOMETRY:-facebook/dinov2-small}" --merger-width 1024 \
    --out "$out/fusion/run"

arms=(plain on-objects on-tokens fusion)
for arm in "${arms[@]}"; do
    probe_objects "$arm" "$out/$arm/run"
    score "$arm" "$out/$arm/run"
done
for arm in plain on-tokens; do probe_tokens "$arm" "$out/$arm/run"; done
score blind "$out/plain/run" --blind

# Differences are from the first arm, plain LoRA.
objects=() answers=()
for arm in "${arms[@]}" base; do
    objects+=("$arm=$out/$arm/objects")
    answers+=("$arm=$out/$arm/answers")
done
tokens=("plain=$out/plain/tokens" "on-tokens=$out/on-tokens/tokens" "base=$out/base/tokens")
run probe.py compare "${objects[@]}" --layers "$loss_layers" --out "$out/compare/objects"
run probe.py compare "${tokens[@]}" --layers "$loss_layers" --out "$out/compare/tokens"
run evaluate.py compare "${answers[@]}" "blind=$out/blind/answers" --out "$out/compare/answers"
