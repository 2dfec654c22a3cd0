#!/usr/bin/env bash
# SpatialStack at the paper's scale, one stage at a time. docs/gpu.md explains each.
#   bash recipes/spatialstack.sh download|check|train|score|table        variables: DATA, OUT, MODEL, LAUNCH, RANKS
set -euo pipefail
root=$(dirname "$0")/..
data=${DATA:-data}
out=${OUT:-out/spatialstack}
model=${MODEL:-Qwen/Qwen3.5-4B}
resize=(--resize crop:518) # the paper's, for training and for both arms
benchmarks="vsibench cvbench blink sparbench"
read -r -a launch <<<"${LAUNCH:-torchrun --standalone --nproc-per-node gpu}"

mix=(
    "$data/annotations/spar_234k.json,root=$data/media,share=0.6"
    "$data/annotations/llava_hound_64k.json,root=$data/media,share=0.6"
    "$data/annotations/merged_qa_scannet_train.json,root=$data/vlm3r,share=0.6"
    "$data/annotations/vsi_appearance_order_vsibench_scannet.json,root=$data/vsi590k,share=0.5"
)

case ${1:-} in
download)  # 334 GB, and as much again unpacked
    fetch() { hf download --repo-type dataset "$@"; }
    fetch Journey9ni/SpatialStackData --local-dir "$data/annotations"
    mkdir -p "$data/media/llava_hound/frames" "$data/vlm3r/scannet" "$data/vsi590k"
    # Only this revision has the images, in slices of one archive.
    fetch jasonzhango/SPAR-7M --revision 976c19177468eabe64e9e2dd0f0450cd32dacc1f --include 'spar-*.tar.gz' \
        --local-dir "$data/archives/spar"
    cat "$data"/archives/spar/spar-*.tar.gz | tar -xz -C "$data/media"
    fetch ShareGPTVideo/train_video_and_instruction --include 'train_300k/*' --local-dir "$data/archives/hound"
    for chunk in "$data"/archives/hound/train_300k/chunk_*.tar.gz; do
        tar -xzf "$chunk" -C "$data/media/llava_hound/frames"
    done
    # The last two sources name the same videos by different paths.
    fetch Journey9ni/aweb --include 'ScanNet/videos/train/*' --local-dir "$data/aweb"
    ln -sfn ../../aweb/ScanNet/videos/train "$data/vlm3r/scannet/videos"
    ln -sfn ../aweb/ScanNet/videos/train "$data/vsi590k/scannet"
    ;;
check)
    python "$root/train_fusion.py" --model "$model" --data "${mix[@]}" --out "$out" "${resize[@]}" --dry-run \
        --workers 16 --ranks "${RANKS:-32}"
    ;;
train) # With exec, a scheduler's signal reaches torchrun, and the job step lasts until the ranks have saved.
    exec "${launch[@]}" "$root/train_fusion.py" --model "$model" --data "${mix[@]}" --out "$out" "${resize[@]}" \
        --workers 4
    ;;
score)
    for benchmark in $benchmarks; do
        "${launch[@]}" "$root/evaluate.py" run --model "$out" "${resize[@]}" --benchmark "$benchmark" \
            --out "$out-$benchmark"
        "${launch[@]}" "$root/evaluate.py" run --model "$model" "${resize[@]}" --benchmark "$benchmark" \
            --out "$out-base-$benchmark"
    done
    ;;
table)
    for benchmark in $benchmarks; do
        python "$root/evaluate.py" compare "base=$out-base-$benchmark" "fused=$out-$benchmark" --out "$out-table-$benchmark"
    done
    ;;
*)
    echo "usage: $0 download|check|train|score|table" >&2
    exit 2
    ;;
esac
