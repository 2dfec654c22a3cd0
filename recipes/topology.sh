#!/usr/bin/env bash
# The topology paper at its own scale, one stage at a time. docs/gpu.md explains each. Only `download` needs a network.
#   bash recipes/topology.sh download|render|probe|sweep|train|score|table [FLAGS]
# FLAGS go to render_scenes.py, `probe.py layers`, train_dirichlet.py (`sweep` and `train`), or evaluate.py (`score`).
# Variables: DATA, OUT, MODEL, LAUNCH, LAMBDAS, SEEDS, BENCHMARKS, MINDCUBE (its split), RESIZE, and from `train` on
# ARMS and the LAMBDA that you chose.
set -euo pipefail
root=$(cd -P "$(dirname "$0")/.." && pwd)
source "$root/recipes/stages.sh"
model=${MODEL:-Qwen/Qwen2.5-VL-7B-Instruct}
data=${DATA:-data/synspat}
out=${OUT:-out/topology/$(basename "$model")}
seeds=${SEEDS:-0 1 2 3}
benchmarks=${BENCHMARKS:-vsibench mindcube}
launch=${LAUNCH:-torchrun --standalone --nproc-per-node 4}
scenes=(--data "$data" --cache-dir "$out/cache") # every lambda and seed starts from the same frozen layers

# The authors' code trains on the objects' names, with the first frame alone. Their paper probes masks, on whole clips.
# A trainer takes all of these from its probe.
first_frame=(--frames 1 --clips-as images)
names=(--pool names "${first_frame[@]}" --tau 2 --basis logistic)
masks=(--pool mask --basis prototypes)

train() { # ARM, then flags. An arm is a baseline or lambda-NUMBER; with mask- in front, it pools masks.
    local method=${1#mask-}
    local probe=$out/probe-names
    [[ $1 != mask-* ]] || probe=$out/probe-mask
    local flags=(--baseline "$method")
    [[ $method != lambda-* ]] || flags=(--lambda-dir "${method#lambda-}")
    [[ $method != 2d && $method != shuffled ]] || flags+=(--lambda-dir "$LAMBDA")
    for seed in $seeds; do
        on_all_gpus train_dirichlet.py --model "$model" "${scenes[@]}" --probe "$probe" "${flags[@]}" --seed "$seed" \
            --out "$out/$1/$seed/run" "${@:2}"
    done
}

evaluate() { # ARM, NAME of the result, then flags
    for seed in $seeds; do
        on_all_gpus evaluate.py run --model "$out/$1/$seed/run" --out "$out/$1/$seed/$2" "${@:3}"
    done
}

compare() { # SCRIPT, NAME of the result, then arms; differences are from the first. Prints where it wrote
    local listed=() folders
    for arm in "${@:3}"; do
        folders=$(for seed in $seeds; do printf '%s,' "$out/$arm/$seed/$2"; done)
        [ "$arm" != base ] || folders=$out/$2
        listed+=("$arm=${folders%,}")
    done
    script "$1" compare "${listed[@]}"
}

case $stage in train | score | table)
    : "${LAMBDA:?set LAMBDA to the value that you chose from the sweep}"
    # The masks see more frames, so they have a plain LoRA of their own.
    arms=${ARMS:-plain lambda-$LAMBDA 2d cogmap shuffled mask-plain mask-lambda-$LAMBDA}
    ;;
esac
case $stage in
download)
    no_flags "$@"
    script recipes/fetch.py --models "$model" --benchmarks $benchmarks
    ;;
render) script render_scenes.py --out "$data" --scenes 1000 --counterfactuals 50 "$@" ;;
probe)
    on_all_gpus probe.py layers --model "$model" "${scenes[@]}" "${names[@]}" --out "$out/probe-names" "$@"
    on_all_gpus probe.py layers --model "$model" "${scenes[@]}" "${masks[@]}" --out "$out/probe-mask" "$@"
    script probe.py steer --model "$model" "${scenes[@]}" --probe "$out/probe-mask" --dtype float32 --out "$out/steer"
    script probe.py counterfactual --model "$model" "${scenes[@]}" --out "$out/counterfactual"
    ;;
sweep)
    arms=plain
    for weight in ${LAMBDAS:-0.3 1 3 9}; do arms+=" lambda-$weight"; done
    for arm in $arms; do
        train "$arm" "$@"
        evaluate "$arm" validation --benchmark synspat --split val "${scenes[@]}" "${first_frame[@]}"
    done
    compare evaluate.py validation $arms
    ;;
train) for arm in $arms; do train "$arm" "$@"; done ;;
score)
    for benchmark in $benchmarks; do
        asking=(--benchmark "$benchmark" --resize "${RESIZE:-$(resize_for "$model" "$benchmark")}" --clips-as images)
        [ "$benchmark" != mindcube ] || asking+=(--split "${MINDCUBE:-full}") # the paper's; no arm trains on its items
        on_all_gpus evaluate.py run --model "$model" "${asking[@]}" --out "$out/$benchmark" "$@"
        for arm in $arms; do evaluate "$arm" "$benchmark" "${asking[@]}" "$@"; done
    done
    for arm in $arms; do
        for seed in $seeds; do
            on_all_gpus probe.py layers --model "$out/$arm/$seed/run" "${scenes[@]}" "${names[@]}" \
                --probe "$out/probe-names" --out "$out/$arm/$seed/probe-names"
        done
    done
    ;;
table)
    no_flags "$@"
    for benchmark in $benchmarks; do compare evaluate.py "$benchmark" $arms base; done
    compare probe.py probe-names $arms base
    ;;
*) refuse "usage: $0 download|render|probe|sweep|train|score|table [FLAGS]" ;;
esac
