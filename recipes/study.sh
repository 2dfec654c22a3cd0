#!/usr/bin/env bash
# Does each method do what its paper says, and do they add up? docs/study.md has the design and the results.
#   bash recipes/study.sh          every arm and seed that has no file in RESULTS yet, then the table and figure
#   bash recipes/study.sh tune     the runs from which LR and LAMBDA are chosen, on validation scenes
# Each capital name below is a variable that you can set. For a GPU, for example:
#   MODEL=Qwen/Qwen2.5-VL-3B-Instruct GEOMETRY=facebook/VGGT-1B LAYERS=14-22 LOSS_LAYERS=16-20 make study
set -euo pipefail
root=$(dirname "$0")/..
model=${MODEL:-HuggingFaceTB/SmolVLM-256M-Instruct} geometry=${GEOMETRY:-facebook/dinov2-small}
name=$(basename "$model")_$(basename "$geometry")
out=${OUT:-out/study/$name} results=${RESULTS:-$root/docs/study/$name}
steps=${STEPS:-360} lr=${LR:-5e-4} lambda=${LAMBDA:-3} layers=${LAYERS:-13-21} loss_layers=${LOSS_LAYERS:-15-19}

run() {
    printf '\n[%d:%02d] %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*"
    PYTHONPATH=$root "${PYTHON:-python}" "$root/$1" "${@:2}"
}
unless() { [ -e "$1" ] || run "${@:2}"; }
common=(--cache-dir "$out/cache" --dtype "${DTYPE:-auto}")
scenes=(--frames 1 --trajectories 1 --objects 4 5)
probing=(--threshold 0.15 --basis-rank 9 --rank-sweep --show)
matched=(--data "$out/data" --lora-layers "$layers" --pack --batch-size 8 --schedule constant --warmup 20
    --weight-decay 0 --workers 0)

# Every arm starts from one warmed-up model, which knows the objects' names and the form of the questions.
prepare() {
    unless "$out/data/val.jsonl" render_scenes.py --out "$out/data" --scenes "${SCENES:-400}" "${scenes[@]}" --questions 4
    unless "$out/warm-up.jsonl" recipes/warm_up.py "$out/data" "$out/warm-up.jsonl"
    unless "$out/warm-up/final" train_fusion.py --model "$model" "${common[@]}" --geometry none --lora --pack \
        --data "$out/warm-up.jsonl" --batch-size 16 --lr 7e-4 --lora-dropout 0 --steps "${WARM_UP_STEPS:-720}" \
        --save-every 120 --workers 0 --out "$out/warm-up"
    unless "$out/basis/report.json" probe.py layers --model "$out/warm-up" "${common[@]}" --data "$out/data" \
        "${probing[@]}" --out "$out/basis"
}

shape() { # FROM, STEPS, then more flags. Sets `trained`. Seed 0 is also measured on the validation scenes.
    trained=$out/$arm-lr$lr-lambda$lambda-$seed
    unless "$trained/final" train_dirichlet.py --model "$1" "${common[@]}" "${matched[@]}" --probe "$out/basis" \
        --loss-layers "$loss_layers" --steps "$2" --lr "$lr" --lambda-dir "$lambda" --seed "$seed" \
        --eval-every $((seed ? 0 : $2)) --out "$trained" "${@:3}"
}

fuse() { # At a constant rate, the checkpoint half-way is also the result of a run half as long.
    trained=$out/fusion-lr$lr-$seed
    unless "$trained/final" train_fusion.py --model "$out/warm-up" "${common[@]}" "${matched[@]}" --lora \
        --geometry "$geometry" --merger-width 1024 --steps "$steps" --save-every $((steps / 2)) --keep 3 --lr "$lr" \
        --seed "$seed" --out "$trained"
}

train() {
    [ "$arm" = untuned ] || prepare
    case $arm in
    untuned) trained=$model ;;
    warm-up) trained=$out/warm-up ;;
    plain | blind) arm=plain lambda=0 shape "$out/warm-up" "$steps" --baseline plain ;;
    dirichlet) shape "$out/warm-up" "$steps" ;;
    shuffled) shape "$out/warm-up" "$steps" --baseline shuffled ;;
    fusion) fuse ;;
    both) fuse; shape "$trained/checkpoints/$(printf step-%07d $((steps / 2)))" $((steps - steps / 2)) ;;
    *) echo "ARMS: there is no arm called $arm" >&2 && exit 2 ;;
    esac
}

measure() {
    local at=$out/measured/$arm-$seed flags=(--model "$trained" "${common[@]}" --data "$out/test")
    unless "$out/test/val.jsonl" render_scenes.py --out "$out/test" --scenes "${TEST_SCENES:-150}" "${scenes[@]}" \
        --questions 6 --seed 1
    if [ "$arm" = blind ]; then flags+=(--blind); else run probe.py layers "${flags[@]}" "${probing[@]}" --out "$at/probe"; fi
    run evaluate.py run "${flags[@]}" --benchmark synspat --split all --workers 0 --out "$at/eval"
    run recipes/study_results.py record "$at" "$trained" "$loss_layers" "$results/$arm-$seed.json"
}

if [ "${1:-}" = tune ]; then
    seed=0
    for rate in ${RATES-2e-4 5e-4}; do arm=plain lr=$rate train; done
    for weight in ${LAMBDAS-1 3}; do arm=dirichlet lambda=$weight train; done
    tail -n 1 "$out"/*-0/validation.jsonl
    exit
fi
for seed in ${SEEDS:-0 1 2}; do
    for arm in ${ARMS:-untuned warm-up plain blind dirichlet shuffled fusion both}; do
        case $arm-$seed in untuned-[!0]* | warm-up-[!0]* | blind-[!0]*) continue ;; esac # a floor is measured once
        [ -e "$results/$arm-$seed.json" ] || { train; measure; }
    done
done
run recipes/study_results.py table "$results"
