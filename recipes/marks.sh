#!/usr/bin/env bash
# Which of two drawn marks is nearer? It trains on any scans with depth, and answers others' questions.
# docs/marks.md has design and results.
#   bash recipes/marks.sh SCANS OUT [FILE...]   each FILE is a test, for --benchmark custom
# Variables: PYTHON, LAYOUT, GEOMETRY, DTYPE, STEPS, ARMS, RESULTS
set -euo pipefail
root=$(dirname "$0")/..
scans=${1:?give the scans: for the plain layout a JSON Lines file, else a folder}
out=${2:?give a folder to write}
source "$root/recipes/common.sh"
for file in "${@:3}"; do
    [ -f "$file" ] || { echo "$file is not a file" >&2 && exit 2; }
done

base=HuggingFaceTB/SmolVLM-256M-Instruct
steps=${STEPS:-300}
results=${RESULTS:-$out/results-$steps}

# One cache for every script: each photo goes through the vision tower once.
shared=(--cache-dir "$out/cache" --dtype "${DTYPE:-$(fastest_dtype)}" --resize native --workers 0)
training=("${shared[@]}" --data "$out/training" --pack --lora-dropout 0 --save-every 50)

unless "$out/data/val.jsonl" import_scans.py --layout "${LAYOUT:-plain}" --scans "$scans" --out "$out/data" --frames 1 \
    --kinds nearer_mark --questions 15 --val-share 0.3
unless "$out/test/val.jsonl" recipes/rooms_results.py split "$out"

# The warm-up, as for cells in pointing.sh. It sees where the marks are, and no depth.
run recipes/train_pointing.py --model "$root/recipes/pointing" "${training[@]}" --batch-size 16 --steps 400 \
    --out "$out/finding"
run recipes/halve_adapter.py "$root/recipes/pointing" "$out/finding/final/tuned" "$out/finds"
run recipes/train_comparing.py --model "$out/finds" "${training[@]}" --lora-layers 15-23 --batch-size 8 --steps 150 \
    --out "$out/comparing"
run recipes/halve_adapter.py "$out/finds" "$out/comparing/final/tuned" "$out/start"

for arm in ${ARMS:-untuned plain fusion}; do
    [ ! -e "$results/$arm-0.json" ] || continue
    trained=$out/runs/$arm-$steps
    matched=(--model "$out/start" "${training[@]}" --lora --lora-layers 14-23 --batch-size 10 --steps "$steps" --lr 5e-4
        --warmup 0.02 --weight-decay 0 --out "$trained")
    case $arm in
    untuned) trained=$base ;;
    plain) run train_fusion.py "${matched[@]}" --geometry none ;;
    fusion)
        # The geometry enters just below the heads that look at a mark, so that the layers below come from the cache.
        run train_fusion.py "${matched[@]}" --geometry "${GEOMETRY:-facebook/dinov2-small}" --pairs 11:14 \
            --merger-width 1024 --read-out 1 --read-depth 1 --read-depth-layers 14
        ;;
    *) echo "ARMS: there is no arm called $arm" >&2 && exit 2 ;;
    esac

    measured=$out/measured/$arm-$steps
    answering=(evaluate.py run --model "$trained" "${shared[@]}")
    run "${answering[@]}" --benchmark synspat --data "$out/training" --out "$measured/choosing"
    for file in "${@:3}"; do
        name=$(basename "$(cd "$(dirname "$file")" && pwd)")-$(basename "${file%.*}")
        run "${answering[@]}" --benchmark custom --data "$file" --out "$measured/$name"
    done
    run recipes/rooms_results.py record "$measured" "$trained" "$results/$arm-0.json"
done
run recipes/rooms_results.py table "$results"
