#!/usr/bin/env bash
# SpatialStack at the paper's scale, one stage at a time. docs/gpu.md explains each. Only `download` needs a network.
#   bash recipes/spatialstack.sh download|check|released|train|score|table [FLAGS]
# The FLAGS of `check` and `train` go to train_fusion.py, and those of `released` and `score` to evaluate.py.
# Variables: DATA, OUT, MODEL, GEOMETRY, ARMS, BENCHMARKS, RESIZE to score at, LAUNCH, and RANKS for `check` to plan for
set -euo pipefail
root=$(cd -P "$(dirname "$0")/.." && pwd)
source "$root/recipes/stages.sh"
data=${DATA:-data}
out=${OUT:-out/spatialstack}
model=${MODEL:-Qwen/Qwen3.5-4B}
geometry=${GEOMETRY:-facebook/VGGT-1B}
released=Journey9ni/SpatialStack-Qwen3.5-4B
arms=${ARMS:-none fused} # the gain of fusion is over the same training without geometry
benchmarks=${BENCHMARKS:-vsibench cvbench blink sparbench}
launch=${LAUNCH:-torchrun --standalone --nproc-per-node gpu}

training=(
    --model "$model" --resize crop:518 --data
    "$data/annotations/spar_234k.json,root=$data/media,share=0.6"
    "$data/annotations/llava_hound_64k.json,root=$data/media,share=0.6"
    "$data/annotations/merged_qa_scannet_train.json,root=$data/vlm3r,share=0.6"
    "$data/annotations/vsi_appearance_order_vsibench_scannet.json,root=$data/vsi590k,share=0.5"
)

for arm in $arms; do
    [[ $arm == none || $arm == fused ]] || refuse "ARMS may list none and fused, not $arm"
done

geometry_of() { # ARM
    if [ "$1" = fused ]; then echo "$geometry"; else echo none; fi
}

check_flags() { # those for train_fusion.py. Each arm needs a folder and a geometry of its own.
    for word in "$@"; do
        case ${word%%=*} in
        --out | --model | --geometry) refuse "set OUT, MODEL or GEOMETRY in place of $word, since other stages need it too" ;;
        esac
    done
    python -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("fla"))' ||
        echo "warning: flash-linear-attention is missing, so Qwen3.5 trains slowly; pip install '.[gpu]'" >&2
}

dataset() {
    hf download --repo-type dataset "$@"
}

case $stage in
download)
    no_flags "$@"
    mkdir -p "$data/media/llava_hound/frames" "$data/archives" "$data/vlm3r/scannet" "$data/vsi590k"
    echo "Disk, as estimates: 650 GB in $data, of which the 315 in archives/ can be deleted afterwards;"
    echo "50 GB in the Hugging Face cache; and, to train both arms without --lora, 330 GB in $out."
    df -h "$data"

    # The small downloads come first, so that a refusal shows early.
    script recipes/fetch.py --models "$model" "$released" --encoders "$geometry" --benchmarks vsibench $benchmarks
    dataset Journey9ni/SpatialStackData --local-dir "$data/annotations"

    # The last two sources name the same videos by different paths.
    dataset Journey9ni/aweb --include 'ScanNet/videos/train/*' --local-dir "$data/aweb"
    ln -sfn ../../aweb/ScanNet/videos/train "$data/vlm3r/scannet/videos"
    ln -sfn ../aweb/ScanNet/videos/train "$data/vsi590k/scannet"

    if [ ! -e "$data/media/.spar-unpacked" ]; then
        # Only this revision has the images, in slices of one archive.
        dataset jasonzhango/SPAR-7M --revision 976c19177468eabe64e9e2dd0f0450cd32dacc1f --include 'spar-*.tar.gz' \
            --local-dir "$data/archives/spar"
        cat "$data"/archives/spar/spar-*.tar.gz | tar -xz -C "$data/media"
        touch "$data/media/.spar-unpacked"
    fi
    if [ ! -e "$data/media/.hound-unpacked" ]; then
        dataset ShareGPTVideo/train_video_and_instruction --include 'train_300k/*' --local-dir "$data/archives/hound"
        for chunk in "$data"/archives/hound/train_300k/chunk_*.tar.gz; do
            tar -xzf "$chunk" -C "$data/media/llava_hound/frames"
        done
        touch "$data/media/.hound-unpacked"
    fi
    ;;
check) # The arms read the same rows, and the fused one needs more memory.
    check_flags "$@"
    script train_fusion.py "${training[@]}" --geometry "$geometry" --out "$out/fused" --dry-run --workers 16 \
        --ranks "${RANKS:-8}" "$@"
    ;;
released) # If the authors' own weights miss the paper's figure here, the set-up is at fault, and not your training.
    on_all_gpus evaluate.py run --model "$released" --benchmark vsibench --out "$out/vsibench/released" "$@"
    script recipes/paper_table.py "$out/vsibench"
    ;;
train)
    check_flags "$@"
    for arm in $arms; do
        on_all_gpus train_fusion.py "${training[@]}" --geometry "$(geometry_of "$arm")" --out "$out/$arm" --workers 4 "$@"
    done
    ;;
score) # The authors train on the crop, and score Qwen3.5 on the whole picture.
    for benchmark in $benchmarks; do
        asking=(--benchmark "$benchmark" --resize "${RESIZE:-$(resize_for "$model" "$benchmark")}")
        on_all_gpus evaluate.py run --model "$model" "${asking[@]}" --out "$out/$benchmark/base" "$@"
        for arm in $arms; do
            on_all_gpus evaluate.py run --model "$out/$arm" "${asking[@]}" --out "$out/$benchmark/$arm" "$@"
        done
    done
    ;;
table) # Differences are from the first arm.
    no_flags "$@"
    for benchmark in $benchmarks; do
        folders=()
        for arm in $arms base; do folders+=("$out/$benchmark/$arm"); done
        script evaluate.py compare "${folders[@]}"
    done
    script recipes/paper_table.py "$out/vsibench"
    ;;
*) refuse "usage: $0 download|check|released|train|score|table [FLAGS]" ;;
esac
