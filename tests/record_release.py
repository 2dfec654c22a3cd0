"""Store a small folder of every kind that this checkout writes: python tests/record_release.py ARCHIVE.zip

The archive also holds the tiny models, each folder's command, and what every trained model replied. test_formats.py
holds later releases to it, so an archive is never made again. Only the public interface is used here.
"""

import importlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

import scan_files
import tiny
import topofuse
from helpers import conversation, python, write_rows

ENCODER = """import transformers

from topofuse.geometry import Encoder


class StoredVit(Encoder):
    patch = 16
    skip = 1
    mean = std = (0.5, 0.5, 0.5)
    depth = 4
    width = 12

    @classmethod
    def recognises(cls, weights):
        return weights.folder.name == "stored-vit"

    def load_model(self, last_layer):
        return self.weights.load(transformers.ViTForImageClassification, self.device, self.dtype).vit

    def encode(self, images, layers):
        states = self.model(images, interpolate_pos_encoding=True, output_hidden_states=True).hidden_states
        return [states[layer + 1] for layer in layers]
"""
SEEN = "--device cpu --model model --data data"
SHORT = "--steps 3 --batch-size 2 --lr 1e-2 --warmup 0 --save-every 2 --workers 0"
LORA = f"{SHORT} --lora-rank 1 --lora-layers 3-4"
FUSION = f"train_fusion {SEEN} {LORA} --lora"
DIRICHLET = f"train_dirichlet {SEEN} {LORA} --probe probe --eval-every 0"
ANSWER = (
    "evaluate run --device cpu --data data --benchmark synspat --split all --allow-seen --max-new-tokens 3 --workers 0"
)

# By the folder that each writes.
COMMANDS = {
    "data": "render_scenes --scenes 8 --frames 2 --size 112 --trajectories 1 --questions 2 --val-share 0.25 --depth "
    "--counterfactuals 1 --workers 1",
    "rooms": "import_scans --layout plain --scans scans/scans.jsonl --val-share 0.3 --workers 1",
    "probe": f"probe layers {SEEN} --threshold 0.1 --basis-rank 2 --rank-sweep --show",
    "probe-tokens": f"probe layers {SEEN} --pool tokens --show",
    "probe-rooms": "probe layers --device cpu --model model --data rooms --threshold 0.05 --rank-sweep --show",
    "steer": f"probe steer {SEEN} --probe probe --scenes 2 --objects 1",
    "counterfactual": f"probe counterfactual {SEEN}",
    "roi": "probe roi --device cpu --model model --geometry dinov2 --image scans/image/0.png --box 9 9 50 50",
    "dirichlet": f"train_dirichlet {SEEN} {SHORT} --lora-rank 1 --probe probe --eval-every 2 --merge",
    "dirichlet-tokens": f"{DIRICHLET} --probe probe-tokens --pack",
    "cogmap": f"{DIRICHLET} --baseline cogmap",
    "shuffled": f"{DIRICHLET} --baseline shuffled",
    "fused": f"{FUSION} --geometry dinov2 --merger-width 2 --eval-data data --eval-every 2 --merge",
    "layer-norm": f"{FUSION} --geometry dinov2 --merger-width 2 --merger-norm layer --pairs 3:-1 1:2 2:2",
    "depth": f"{FUSION} --geometry depth --merger-width 2",
    "control": f"{FUSION} --geometry dinov2 --merger-width 2 --geometry-control other",
    "own-encoder": f"{FUSION} --geometry stored-vit --merger-width 2",
    "heads": f"{FUSION} --geometry none --read-out 1 --pack",
    "distilled": f"{FUSION} --geometry dinov2 --distill 0.5",
    "stacked": f"{DIRICHLET} --model fused",
    "defaults": "train_fusion --device cpu --model qwen --data talk.jsonl --geometry dinov2 --merger-width 2 --lora "
    "--lora-rank 1 --lora-layers 3-4 --batch-size 1 --save-every 2 --workers 0",
    "fused-two-ranks": f"{FUSION} --geometry dinov2 --merger-width 2 --read-out 1",
    "dirichlet-two-ranks": DIRICHLET,
    "eval": f"{ANSWER} --model fused",
    "eval-depth": f"{ANSWER} --model depth --frames 1",
    "eval-blind": f"{ANSWER} --model model --blind",
    "eval-control": f"{ANSWER} --model control --geometry-control other",
    "compared": "evaluate compare eval eval-blind",
}
QUESTION = "Is the red cube behind the blue sphere?"


def run(folder, command):
    name, *words = [*command.split(), "--out", folder]
    if folder.endswith("two-ranks"):
        python("-m", f"topofuse.{name}", *words, ranks=2)
    else:
        importlib.import_module(name).main(words)


def write_inputs(root):
    tiny.save_vlm("smolvlm", root / "model")
    tiny.save_vlm("qwen25", root / "qwen")
    tiny.save_dinov2(root / "dinov2")
    tiny.save_vit(root / "stored-vit")
    (root / "stored_encoder.py").write_text(ENCODER)

    scans = []
    for number, folder in enumerate(["scans", "scans/b", "scans/c"]):
        filmed = scan_files.film(scan_files.CUBES[number:], frames=2)
        scan = scan_files.plain_scan(filmed, root / folder, f"room-{number}")
        for frame in scan["frames"]:
            frame |= {key: f"../{folder}/{frame[key]}" for key in ("image", "mask", "depth")}
        scans.append(scan)
    scan_files.write_plain(root / "scans", *scans)

    photos = ["scans/image/0.png", "scans/image/1.png", "scans/b/image/0.png"]
    write_rows(root / "talk.jsonl", [conversation("<image>\nWhat is it?", "a cube", image=photo) for photo in photos])


def break_off(root):
    """What a kill leaves of a run after its second step, and of an evaluation after five answers."""
    for whole, log, lines in (("fused", "metrics.jsonl", 2), ("eval", "predictions.jsonl", 5)):
        unfinished = root / f"{whole}-unfinished"
        shutil.copytree(root / whole, unfinished, ignore=shutil.ignore_patterns("final", "results.json"))
        (unfinished / log).write_text("".join((unfinished / log).read_text().splitlines(keepends=True)[:lines]))


def record_replies(root):
    clip = min(Path("data").glob("scenes/*/t0/frames"))
    models = [path.parent for path in Path().glob("*/run.json") if (path.parent / "final").exists()]
    models += [*Path().glob("*/merged"), Path("fused-unfinished/checkpoints/step-0000002")]
    logits = {}
    replies = {}
    for folder in sorted(models):
        model = topofuse.load(folder, "cpu", geometry_control="none")
        logits[str(folder)] = model.logits(clip, QUESTION)
        replies[str(folder)] = model.ask(clip, QUESTION, max_new_tokens=3)
    save_file(logits, root / "logits.safetensors")
    recorded = {"commands": COMMANDS, "media": str(clip), "question": QUESTION, "replies": replies}
    (root / "recorded.json").write_text(json.dumps(recorded, indent=1))


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve()
    assert not archive.exists()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(prefix="made-elsewhere-") as folder:
        root = Path(folder)
        os.chdir(root)
        sys.path.append(folder)
        write_inputs(root)
        importlib.import_module("stored_encoder")
        for out, command in COMMANDS.items():
            run(out, command)
        break_off(root)
        record_replies(root)

        for unread in [*root.glob("*/*.png"), *root.glob("*/*.html")]:  # for people; no script reads them
            unread.unlink()
        shutil.rmtree(root / "__pycache__", ignore_errors=True)
        shutil.make_archive(str(archive.with_suffix("")), "zip", root)
