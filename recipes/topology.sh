#!/usr/bin/env bash
# The topology paper at its own scale, one stage at a time. docs/gpu.md explains each.
#   bash recipes/topology.sh download|render|probe|sweep|train|score|table
# Variables: DATA, OUT, MODEL, LAUNCH, LAMBDAS, SEEDS, BENCHMARKS, RESIZE, and from `train` on the LAMBDA that you chose.
set -euo pipefail
root=$(dirname "$0")/..
model=${MODEL:-Qwen/Qwen2.5-VL-7B-Instruct}
data=${DATA:-data/synspat} out=${OUT:-out/topology/$(basename "$model")}
seeds=${SEEDS:-0 1 2 3} benchmarks=${BENCHMARKS:-vsibench mindcube}
read -r -a launch <<<"${LAUNCH:-torchrun --standalone --nproc-per-node 4}"
scenes=(--data "$data" --cache-dir "$out/cache") # every lambda and seed starts from the same frozen layers

train() { # ARM, which is a baseline or lambda-NUMBER
    local flags=(--baseline "$1")
    [[ $1 != lambda-* ]] || flags=(--lambda-dir "${1#lambda-}")
    [[ $1 != 2d && $1 != shuffled ]] || flags+=(--lambda-dir "$LAMBDA")
    for seed in $seeds; do
        "${launch[@]}" "$root/train_dirichlet.py" --model "$model" "${scenes[@]}" --probe "$out/probe" "${flags[@]}" \
            --seed "$seed" --out "$out/$1/$seed/run"
    done
}

evaluate() { # ARM, NAME of the result, then flags
    for seed in $seeds; do
        "${launch[@]}" "$root/evaluate.py" run --model "$out/$1/$seed/run" "${@:3}" --out "$out/$1/$seed/$2"
    done
}

resize_for() { # BENCHMARK. The protocol's, by name, since an untuned model alone would get its processor's tiles.
    case ${model##*/}:$1 in
    Qwen2.5*:mindcube) echo area:3136-230400 ;;
    Qwen2.5*) echo crop:518 ;;
    Qwen*:mindcube) echo area:4096-230400 ;;
    Qwen*) echo area:200704-1605632 ;;
    *) echo native ;;
    esac
}

compare() { # SCRIPT, NAME of the result, then arms; differences are from the first. Prints where it wrote
    local listed=() folders
    for arm in "${@:3}"; do
        folders=$(for seed in $seeds; do printf '%s,' "$out/$arm/$seed/$2"; done)
        [ "$arm" = base ] && listed+=("base=$out/$2") || listed+=("$arm=${folders%,}")
    done
    python "$root/$1" compare "${listed[@]}"
}

case ${1:-} in train | score | table)
    arms=(plain "lambda-${LAMBDA:?set LAMBDA to the value that you chose from the sweep}" 2d cogmap shuffled)
    ;;
esac
case ${1:-} in
download) hf download "$model" ;; # a benchmark is downloaded when it is first scored
render) python "$root/render_scenes.py" --out "$data" --scenes 1000 --counterfactuals 50 ;;
probe)
    "${launch[@]}" "$root/probe.py" layers --model "$model" "${scenes[@]}" --basis prototypes --out "$out/probe"
    python "$root/probe.py" steer --model "$model" "${scenes[@]}" --probe "$out/probe" --dtype float32 --out "$out/steer"
    python "$root/probe.py" counterfactual --model "$model" "${scenes[@]}" --out "$out/counterfactual"
    ;;
sweep)
    arms=(plain)
    for weight in ${LAMBDAS:-0.3 1 3 9}; do arms+=("lambda-$weight"); done
    for arm in "${arms[@]}"; do
        train "$arm"
        evaluate "$arm" validation --benchmark synspat --split val "${scenes[@]}"
    done
    compare evaluate.py validation "${arms[@]}"
    ;;
train) for arm in "${arms[@]}"; do train "$arm"; done ;;
score)
    for benchmark in $benchmarks; do
        asking=(--benchmark "$benchmark" --resize "${RESIZE:-$(resize_for "$benchmark")}")
        "${launch[@]}" "$root/evaluate.py" run --model "$model" "${asking[@]}" --out "$out/$benchmark"
        for arm in "${arms[@]}"; do evaluate "$arm" "$benchmark" "${asking[@]}"; done
    done
    for arm in "${arms[@]}"; do
        for seed in $seeds; do
            "${launch[@]}" "$root/probe.py" layers --model "$out/$arm/$seed/run" "${scenes[@]}" --basis prototypes --probe "$out/probe" \
                --out "$out/$arm/$seed/probe"
        done
    done
    ;;
table)
    for benchmark in $benchmarks; do compare evaluate.py "$benchmark" "${arms[@]}" base; done
    compare probe.py probe "${arms[@]}" base
    ;;
*)
    echo "usage: $0 download|render|probe|sweep|train|score|table" >&2
    exit 2
    ;;
esac
