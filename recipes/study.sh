#!/usr/bin/env bash
# What gives a small VLM 3D sense? docs/study.md has the design and the results.
#   bash recipes/study.sh          every arm and seed that has no file in RESULTS yet, then the table and figure
#   bash recipes/study.sh tune     runs from which to choose LR and LAMBDA, on validation scenes
#   bash recipes/study.sh causal   steering and counterfactuals on the read-out arm; see docs/probing.md
# Each capital name below is a variable that you can set. RESIZE is every arm's. ROOMS names real scans to answer about too.
# For a GPU:
#   MODEL=Qwen/Qwen2.5-VL-3B-Instruct GEOMETRY=facebook/VGGT-1B LAYERS=14-22 LOSS_LAYERS=16-20 make study
set -euo pipefail
root=$(dirname "$0")/..
source "$root/recipes/common.sh"

smolvlm=HuggingFaceTB/SmolVLM-256M-Instruct
model=${MODEL:-$smolvlm}
geometry=${GEOMETRY:-facebook/dinov2-small}
name=$(basename "$model")${GEOMETRY:+-with-$(basename "$geometry")}
out=${OUT:-out/study/$name}
results=${RESULTS:-$root/docs/study/$name}
steps=${STEPS:-400}
lr=${LR:-1e-3}
lambda=${LAMBDA:-3}
layers=${LAYERS:-13-21}
loss_layers=${LOSS_LAYERS:-15-19}
first=${layers%%[-,]*} # the lowest layer that trains

common=(--cache-dir "$out/cache" --dtype "${DTYPE:-$(fastest_dtype)}" --resize "$(one_resize "$model")")
scenes=(--frames 1 --trajectories 1 --objects 4 5 --depth)
matched=("${common[@]}" --data "$out/data" --lora-layers "$layers" --lora-dropout 0 --pack --batch-size 8
    --schedule cosine --warmup 20 --weight-decay 0 --workers 0)
# Mergers that add inside the LoRA band leave the layers below it to the cache, so every arm costs about the same.
case $geometry in *VGGT*) usual="11 17 23" ;; *) usual="5 8 11" ;; esac
read -r low middle high <<<"${GEOMETRY_LAYERS:-$usual}"
with_encoder=(--geometry "$geometry" --merger-width 1024 --pairs "$low:$first" "$middle:$((first + 1))" "$high:$((first + 2))")
with_depth=(--geometry depth --merger-width 1024 --pairs "11:$first" "17:$((first + 1))" "23:$((first + 2))")

# Every arm starts from one warmed-up model, which knows the objects' names and the form of the questions.
prepare() {
    warm_up=$root/recipes/warm-up
    if [ "$model" != "$smolvlm" ]; then
        warm_up=$out/warm-up/run # unlike a bare adapter, it hands its preprocessing on to every arm
        [ -e "$warm_up/final" ] || OUT=$out/warm-up MODEL=$model bash "$root/recipes/warm_up.sh"
    fi
    unless "$out/data/val.jsonl" render_scenes.py --out "$out/data" --scenes "${SCENES:-500}" --val-share 0.2 \
        "${scenes[@]}" --questions 8 --seed 2
    unless "$out/test/val.jsonl" render_scenes.py --out "$out/test" --scenes "${TEST_SCENES:-400}" "${scenes[@]}" \
        --questions 4 --seed 3 --counterfactuals 40
}

basis() { # POOL. The warm-up's identity directions, for the Dirichlet loss and for measuring every arm.
    local threshold=()
    [ "$1" != mask ] || threshold=(--threshold 0.15)
    unless "$out/basis-$1/report.json" probe.py layers --model "$warm_up" "${common[@]}" --basis prototypes --data "$out/data" \
        --pool "$1" ${threshold[@]+"${threshold[@]}"} --basis-rank 9 --rank-sweep --show --out "$out/basis-$1"
}

shape() { # FROM, STEPS, POOL, then more flags
    basis "$3"
    unless "$trained/final" train_dirichlet.py --model "$1" "${matched[@]}" --steps "$2" --lr "$lr" --seed "$seed" \
        --probe "$out/basis-$3" --loss-layers "$loss_layers" --eval-every $((validating ? $2 : 0)) --out "$trained" "${@:4}"
}

fuse() { # STEPS, then more flags
    unless "$trained/final" train_fusion.py --model "$warm_up" "${matched[@]}" --lora --steps "$1" --lr "$lr" \
        --seed "$seed" --out "$trained" "${@:2}"
}

train() { # Sets `trained`.
    trained=$runs/$arm-lr$lr-lambda$lambda-$seed
    case $arm in
    untuned) trained=$model ;;
    warm-up) trained=$warm_up ;;
    blind) arm=plain train ;;
    plain) shape "$warm_up" "$steps" mask --baseline plain ;;
    dirichlet) shape "$warm_up" "$steps" mask --lambda-dir "$lambda" ;;
    shuffled) shape "$warm_up" "$steps" mask --lambda-dir "$lambda" --baseline shuffled ;;
    listed) shape "$warm_up" "$steps" names --baseline plain ;;
    names) shape "$warm_up" "$steps" names --lambda-dir "$lambda" ;;
    fusion) fuse "$steps" "${with_encoder[@]}" ;;
    depth) fuse "$steps" "${with_depth[@]}" ;;
    other-depth) fuse "$steps" "${with_depth[@]}" --geometry-control other ;;
    distill) fuse "$steps" --geometry depth --distill 0.5 --distill-layer $((first + 3)) ;;
    read-out) fuse "$steps" --geometry none --read-out 1 ;;
    depth-read-out) fuse "$steps" "${with_depth[@]}" --read-out 1 ;;
    both)
        trained=$trained-fused fuse $((steps / 2)) "${with_encoder[@]}"
        shape "$trained-fused" $((steps - steps / 2)) mask --lambda-dir "$lambda"
        ;;
    *) echo "ARMS: there is no arm called $arm" >&2 && exit 2 ;;
    esac
}

measure() {
    local at=$out/measured/$arm-$seed
    local asking=(--model "$trained" "${common[@]}" --benchmark synspat --split all --workers 0)
    local probes=("$out/basis-mask")
    case $arm in
    blind) asking+=(--blind --batch-size 64) probes=() ;;
    other-depth) asking+=(--geometry-control other) ;;
    listed | names) probes+=("$out/basis-names") ;;
    esac
    basis mask
    run evaluate.py run "${asking[@]}" --data "$out/test" --out "$at/eval"
    if [ -n "${ROOMS:-}" ]; then
        [ -e "$out/rooms/val.jsonl" ] || import_rooms "$ROOMS" "$out/rooms"
        if [[ $arm != *depth* ]] || has_depth "$out/rooms"; then
            run evaluate.py run "${asking[@]}" --data "$out/rooms" --out "$at/rooms"
        fi
    fi
    for probe in ${probes[@]+"${probes[@]}"}; do
        run recipes/study_results.py map "$at" "$trained" "$loss_layers" "$probe" "$out"
    done
    run recipes/study_results.py record "$at" "$trained" "$loss_layers" "$results/$arm-$seed.json"
}

validating=0
runs=$out/runs
if [ "${1:-}" = tune ]; then
    seed=0
    validating=1
    runs=$out/tune
    prepare
    for rate in ${RATES-5e-4 1e-3}; do arm=plain lr=$rate train; done
    for weight in ${LAMBDAS-1 3}; do arm=dirichlet lambda=$weight train; done
    tail -n 1 "$runs"/*-0/validation.jsonl
    exit
fi
if [ "${1:-}" = causal ]; then
    seed=0
    arm=read-out
    prepare
    train
    tested=(--model "$trained" "${common[@]}" --data "$out/test")
    run probe.py layers "${tested[@]}" --threshold 0.15 --basis prototypes --basis-rank 9 --rank-sweep --show --out "$out/causal/probe"
    steering=("${tested[@]}" --probe "$out/causal/probe" --axis right --layer "$first" --scenes 20)
    run probe.py steer "${steering[@]}" --direction displacement --out "$out/causal/steer-displacement"
    run probe.py steer "${steering[@]}" --direction probe --out "$out/causal/steer-probe"
    run probe.py steer "${steering[@]}" --direction displacement --alphas -1 1 --out "$out/causal/steer-far"
    run probe.py counterfactual "${tested[@]}" --out "$out/causal/counterfactual"
    exit
fi
arms="plain blind dirichlet listed names fusion depth other-depth distill read-out"
for seed in ${SEEDS:-0 1 2}; do
    extra=
    [ "$seed" != 0 ] || extra=depth-read-out # its other seeds run when ARMS names it
    for arm in ${ARMS:-$arms $extra}; do
        case $arm-$seed in untuned-[!0]* | warm-up-[!0]* | blind-[!0]*) continue ;; esac # a floor is measured once
        [ -e "$results/$arm-$seed.json" ] || { prepare; train; measure; }
    done
done
run recipes/study_results.py table "$results"
