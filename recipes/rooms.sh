#!/usr/bin/env bash
# Does geometry make a model better at real photos? It takes any scans with depth. docs/rooms.md has design and results.
#   bash recipes/rooms.sh SCANS [OUT]    every arm and seed that has no file in RESULTS yet, and then the table
# Variables: PYTHON, LAYOUT, MODEL, GEOMETRY, DTYPE, RESIZE, LAYERS, LOSS_LAYERS, STEPS, LR, ARMS, SEEDS, RESULTS, and
#   CHOOSING=1       score on places held out of training, and leave the test places alone
#   OTHER_SCANS      in the plain layout, to test on too
#   OTHER_QUESTIONS  a file for --benchmark custom, to see what the training costs elsewhere; the stock model and `fusion` answer it
set -euo pipefail
root=$(dirname "$0")/..
scans=${1:?give the scans: for the plain layout a JSON Lines file, else a folder}
out=${2:-out/rooms}
source "$root/recipes/common.sh"

base=${MODEL:-HuggingFaceTB/SmolVLM-256M-Instruct}
start=${MODEL:-$root/recipes/pointing}
steps=${STEPS:-1000}
lr=${LR:-5e-4}
results=${RESULTS:-$out/results${CHOOSING:+-choosing}-$steps-$lr}

# One cache for every script: each photo goes through the vision tower once.
shared=(--cache-dir "$out/cache" --dtype "${DTYPE:-$(fastest_dtype)}" --resize "$(one_resize "$base")" --workers 0)
# A step takes ten questions, about one or two photos. Every arm trains the same adapters for as many steps.
matched=(--model "$start" "${shared[@]}" --data "$out/training" --lora --lora-layers "${LAYERS:-8-23}" --lora-dropout 0
    --pack --pack-size 10 --batch-size 10 --steps "$steps" --lr "$lr" --warmup 0.02 --weight-decay 0
    --save-every 100)
encoder=(--geometry "${GEOMETRY:-facebook/dinov2-small}" --merger-width 1024)
reading=(--read-out 1 --read-depth-layers "${LOSS_LAYERS:-8,14}") # layers that train without an encoder too

import_cells() { # OUT, then flags
    unless "$1/val.jsonl" import_scans.py --out "$1" --frames 1 --kinds nearer_cell --val-share 0.3 "${@:2}"
}

train() { # Sets `trained`.
    local script=train_fusion.py flags
    trained=$out/runs/$arm-$steps-$lr-$seed
    case $arm in
    untuned)
        [ -n "${OTHER_QUESTIONS:-}" ] || { echo "ARMS: untuned answers only OTHER_QUESTIONS" >&2 && exit 2; }
        trained=$base && return
        ;;
    plain) flags=(--geometry none) ;;
    read-outs) flags=(--geometry none "${reading[@]}" --read-depth 1) ;;
    fusion) flags=("${encoder[@]}" "${reading[@]}" --read-depth 1) ;;
    other-photo) flags=("${encoder[@]}" "${reading[@]}" --read-depth 1 --geometry-control other) ;;
    depth) flags=(--geometry depth --merger-width 1024 "${reading[@]}" --read-depth 1) ;;
    fusion-alone) flags=("${encoder[@]}") ;;
    dirichlet) script=recipes/train_token_ratio.py flags=("${encoder[@]}" "${reading[@]}" --read-depth 3) ;;
    *) echo "ARMS: there is no arm called $arm" >&2 && exit 2 ;;
    esac
    run "$script" "${matched[@]}" "${flags[@]}" --seed "$seed" --out "$trained"
}

answer() { # NAME, then flags
    run evaluate.py run --model "$trained" "${shared[@]}" "${@:2}" --out "$measured/$1"
}

measure() {
    measured=$out/measured${CHOOSING:+-choosing}/$arm-$steps-$lr-$seed
    if [ -n "${CHOOSING:-}" ]; then
        answer test --benchmark synspat --data "$out/training"
        return
    fi
    if [ -n "${OTHER_QUESTIONS:-}" ] && [[ $arm-$seed =~ ^(untuned-.*|fusion-0)$ ]]; then
        answer other_questions --benchmark custom --data "$OTHER_QUESTIONS"
    fi
    [ "$arm" != untuned ] || return 0 # nothing has told it what a cell is
    answer test --benchmark synspat --data "$out/test"
    if [ -n "${OTHER_SCANS:-}" ] && [ "$arm" != depth ]; then
        import_cells "$out/other" --layout plain --scans "$OTHER_SCANS" --questions 10
        answer other_scans --benchmark synspat --data "$out/other" --split all
    fi
}

for seed in ${SEEDS:-0 1 2}; do
    arms="plain read-outs fusion other-photo"
    [ "$seed" != 0 ] || arms+=" depth fusion-alone dirichlet ${OTHER_QUESTIONS:+untuned}"
    for arm in ${ARMS:-$arms}; do
        [ ! -e "$results/$arm-$seed.json" ] || continue
        import_cells "$out/data" --layout "${LAYOUT:-plain}" --scans "$scans" --questions 30
        unless "$out/test/val.jsonl" recipes/rooms_results.py split "$out"
        train
        measure
        run recipes/rooms_results.py record "$measured" "$trained" "$results/$arm-$seed.json"
    done
done
run recipes/rooms_results.py table "$results"
