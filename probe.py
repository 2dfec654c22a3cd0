"""Find where a VLM keeps the 3D layout of a scene: Section 4 of the topology paper.

`layers` pools each object's visual tokens at every decoder layer, fits the directions that encode which object it is,
and measures how well the vectors mirror the layout before and after those are removed. It reads a folder from
render_scenes.py and writes report.json, basis.safetensors (for train_dirichlet.py), layers.png and index.html.

`roi` is Figure C of SpatialStack's supplement. For a box on an image, it maps how similar every patch is to the box,
at three depths of the geometry encoder and of the vision tower.

    python probe.py roi --image room.jpg --box 120 80 260 200 --out out/roi
    python probe.py layers --model MODEL --data data/synspat --out out/probe
    python probe.py layers --model HuggingFaceTB/SmolVLM-256M-Instruct --data data/small --out out/probe \\
        --basis-rank 9 --threshold 0.15

Axes: C clips, n objects, L layers, T tokens, D the decoder's width.
"""

import argparse
import math
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from topofuse import cli, folders, hub, media, plots, ranks, synspat, topology
from topofuse.errors import UserError
from topofuse.geometry import GeometryEncoder, three_depths
from topofuse.model import Vlm, settle_dtype
from topofuse.sources import Source, open_source
from topofuse.synspat import Clip
from topofuse.vggt import VGGT

# --- Settings ---

FOLDS = 5
LORA_BAND, LOSS_BAND = 9, 5  # layers, as in Appendix H
VIEWS = ("raw", "spatial")  # before and after the identity basis is removed


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    layers = commands.add_parser("layers", description=__doc__, help="metrics and the identity basis at every layer")
    cli.add_model_flags(layers)
    add = layers.add_argument
    add("--data", type=Path, required=True, help="folder from render_scenes.py")
    add("--out", type=Path, required=True, help="folder to write")
    add("--split", choices=["train", "val", "all"], default="all", help="scenes to plot; the report has all three")
    add("--threshold", type=cli.number(float, 0, 1), default=0.3, help="share of a token that an object must cover")
    add("--basis-rank", type=cli.number(int, 1), help="identity directions to remove (default: identities - 1)")
    add("--seed", type=cli.number(int, 0), default=0, help="sets the folds")

    roi = commands.add_parser("roi", description=__doc__, help="what each encoder finds similar to a box on an image")
    cli.add_model_flags(roi, clips=False)
    add = roi.add_argument
    add("--geometry", help=f"VGGT or DINOv2 by hub id or folder (default: a fused model's own, else {VGGT})")
    add("--image", type=Path, required=True, help="an image file")
    add(
        "--box", type=cli.number(int, 0), nargs=4, required=True, metavar=("X1", "Y1", "X2", "Y2"), help="in its pixels"
    )
    add("--out", type=Path, required=True, help="folder to write")
    return parser.parse_args(argv)


# --- One vector per object and layer ---


def vectors_file(out: Path, clip: Clip) -> Path:
    return out / "activations" / f"{folders.digest(clip.scene_id, clip.trajectory)}.safetensors"


@torch.no_grad()
def extract(source: Source, clips: list[Clip], args: argparse.Namespace, device: torch.device) -> None:
    """One forward pass per clip. The frames come first and attention is causal, so no question could change them."""
    todo = [clip for clip in clips[ranks.RANK :: ranks.WORLD] if not vectors_file(args.out, clip).exists()]
    if not todo:
        return
    model = Vlm(source, device, args.dtype, args.cache_dir)
    for clip in tqdm(todo, "pooling", unit="clip", disable=ranks.RANK > 0):
        batch = model.collate([topology.scene_sample(model.backbone, clip, args.frames, args.threshold)])
        _, states = model.states(batch, range(model.backbone.depth))
        pooled = torch.cat([batch.objects.weights @ state.float() for state in states.values()])  # (L, n, D)
        with folders.atomic(vectors_file(args.out, clip)) as scratch:
            clip_id = {"scene_id": clip.scene_id, "trajectory": str(clip.trajectory)}
            save_file({"pooled": pooled, "valid": batch.objects.valid[0]}, scratch, clip_id)


def read_vectors(out: Path, clips: list[Clip], key: str, index: int | slice) -> Tensor:
    """One slice of every clip's file, padded to the most objects. Only one layer is in memory at a time."""
    parts = []
    for clip in clips:
        with hub.open_tensors(vectors_file(out, clip)) as file:
            parts.append(file.get_slice(key)[index].clone())
    return pad_sequence(parts, batch_first=True)


@dataclass
class Truth:
    """What is known about the clips without the model, apart from `valid`."""

    valid: Tensor  # bool (C, n)
    identity: Tensor  # (C, n): one number for each name
    coords: Tensor  # (C, n, 3), in the world
    floor: Tensor  # (C, n, 2), right of the first camera and ahead of it
    fold: Tensor  # (C,): training scenes are dealt into FOLDS folds, and validation scenes are -1


def gather_truth(clips: list[Clip], args: argparse.Namespace) -> Truth:
    names = sorted({name for clip in clips for name in clip.names})
    scenes = sorted({clip.scene_id for clip in clips if clip.split == "train"})
    fold = dict(zip(scenes, (np.random.default_rng(args.seed).permutation(len(scenes)) % FOLDS).tolist(), strict=True))
    if shared := [clip.scene_id for clip in clips if clip.split == "val" and clip.scene_id in fold]:
        raise UserError(f"--data {args.data}: scene {shared[0]} is in both train.jsonl and val.jsonl")
    return Truth(
        read_vectors(args.out, clips, "valid", slice(None)),
        pad_sequence([torch.tensor([names.index(name) for name in clip.names]) for clip in clips], batch_first=True),
        pad_sequence([torch.tensor(clip.coords) for clip in clips], batch_first=True),
        pad_sequence(
            [torch.tensor(synspat.floor_axes(np.array(clip.coords), clip.first_camera())) for clip in clips], True
        ),
        torch.tensor([fold.get(clip.scene_id, -1) for clip in clips]),
    )


# --- Identity and position ---


def identity_basis(vectors: Tensor, identity: Tensor, rank: int | None) -> Tensor:
    """Eq. 4-5. Layouts are random, so an identity's mean over scenes keeps what it is and loses where it was.

    (N, D), (N,) -> orthonormal (D, k): the leading directions of the centred means.
    """
    prototypes = torch.stack([vectors[identity == name].double().mean(0) for name in identity.unique()])  # (K, D)
    directions = torch.linalg.svd(prototypes - prototypes.mean(0), full_matrices=False).Vh
    return directions[: min(len(prototypes) - 1, rank or len(prototypes))].T.float().contiguous()


def predict_position(known: Tensor, known_floor: Tensor, unknown: Tensor) -> Tensor:
    """A ridge probe fitted across scenes. Its penalty is tuned, as layers differ a thousandfold in scale."""
    ridge = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-1, 6, 15))).fit(known.double(), known_floor)
    return torch.from_numpy(ridge.predict(unknown.double()))


def score_layer(pooled: Tensor, truth: Truth, rank: int | None) -> dict[str, dict[str, Tensor]]:
    """For each view, every clip's metrics (C,) and predicted positions (C, n, 2), from object vectors (C, n, D).

    No clip is scored with a basis or probe that has seen its scene: those come from the training scenes of the other
    folds. On its own scenes a basis also removes position, which it has mistaken for identity.
    """
    unknown = torch.full((len(pooled),), torch.nan)
    scores = {
        view: {name: unknown.clone() for name in plots.LATENT_METRICS if name != "position_r2"}
        | {"position": torch.full_like(truth.floor, torch.nan)}
        for view in VIEWS
    }
    for fold in truth.fold.unique():
        held = truth.fold == fold
        fit, test = truth.valid & (~held & (truth.fold >= 0))[:, None], truth.valid & held[:, None]  # (C, n)
        if fit.sum() < 3 or not test.any():
            continue
        for view, basis in zip(VIEWS, (None, identity_basis(pooled[fit], truth.identity[fit], rank)), strict=True):
            for name, values in topology.map_metrics(
                pooled[held], truth.coords[held], truth.valid[held], basis
            ).items():
                scores[view][name][held] = values
            z = topology.remove_basis(pooled, basis)
            scores[view]["position"][test] = predict_position(z[fit], truth.floor[fit], z[test])
    return scores


def summarise(scores: dict[str, Tensor], truth: Truth, chosen: Tensor) -> dict[str, float | None]:
    """Means over the chosen clips, and R^2 over their objects. None where there is too little to go on."""
    means = {name: float(values[chosen].nanmean()) for name, values in scores.items() if name != "position"}
    predicted = chosen[:, None] & scores["position"].isfinite().all(2)
    enough = predicted.sum() >= 3
    means["position_r2"] = r2_score(truth.floor[predicted], scores["position"][predicted]) if enough else math.nan
    return {name: value if math.isfinite(value) else None for name, value in means.items()}


def propose_band(ratios: list[float | None]) -> tuple[list[int], list[int]]:
    """The LoRA band and the loss layers, both centred where the loss layers' mean ratio is lowest (Section 5.3)."""
    values, depth = np.nan_to_num(np.array(ratios, float), nan=1.0), len(ratios)
    lora, loss = min(LORA_BAND, depth), min(LOSS_BAND, depth)
    margin = (lora - loss) // 2
    start = min(range(depth - lora + 1), key=lambda first: values[first + margin : first + margin + loss].mean())
    return list(range(start, start + lora)), list(range(start + margin, start + margin + loss))


# --- The report ---


def at_loss_layers(report: folders.Json, split: str, view: str, name: str) -> float | None:
    values = [report["metrics"][split][view][name][layer] for layer in report["loss_layers"]]
    return None if None in values else float(np.mean(values))


def find_warnings(report: folders.Json) -> list[str]:
    warnings = []
    if report["valid_share"] < 0.7:
        warnings.append(f"only {report['valid_share']:.0%} of the objects cover enough of a token; lower --threshold")
    before, after = (at_loss_layers(report, "all", view, "position_r2") for view in VIEWS)
    if before is not None and after is not None and after < before - 0.01:
        warnings.append(
            f"removing the basis lowers position R² from {before:.2f} to {after:.2f}, so it erases position too; "
            "use more scenes or a lower --basis-rank (colour and shape alone span 9 directions)"
        )
    for split, metrics in report["metrics"].items():
        if lacking := [name for name, values in metrics["spatial"].items() if None in values]:
            warnings.append(f"too few valid objects in the split {split!r} for {', '.join(lacking)}; reported as null")
    return warnings


def write_report(report: folders.Json, args: argparse.Namespace) -> None:
    metrics, lora, loss = report["metrics"][args.split], report["lora_layers"], report["loss_layers"]
    raw, spatial = (
        ", ".join(
            f"{name} {plots.cell(at_loss_layers(report, args.split, view, name))}" for name in plots.LATENT_METRICS
        )
        for view in VIEWS
    )
    lines = [
        f"{metrics['scenes']} scenes ({args.split}); {report['valid_share']:.0%} of all objects are valid.",
        f"Proposed: --lora-layers {lora[0]}-{lora[-1]} --loss-layers {loss[0]}-{loss[-1]}",
        f"At the loss layers, raw: {raw}.",
        f"With {report['basis_rank']} identity directions removed: {spatial}.",
    ]
    columns = {f"{name} ({view})": metrics[view][name] for name in plots.LATENT_METRICS for view in VIEWS}
    table: list[list[object]] = [
        ["layer", *columns],
        *([layer, *row] for layer, row in enumerate(zip(*columns.values(), strict=True))),
    ]
    plots.layer_curves(report, args.out / "layers.png")
    notes = [f"Warning: {warning}." for warning in report["warnings"]]
    plots.page(
        args.out / "index.html", f"Latent scene topology of {Path(args.model).name}", lines + notes, "layers.png", table
    )
    folders.write_json(args.out / "report.json", report)
    print("\n".join([*lines, f"Report: {args.out / 'index.html'}"]))
    for warning in report["warnings"]:
        cli.warn(warning)


def layers(args: argparse.Namespace, device: torch.device) -> None:
    questions = synspat.read(args.data, "all")
    clips = list({(q.clip.scene_id, q.clip.trajectory): q.clip for q in questions}.values())
    source = open_source(args.model, args.resize)
    inputs = {"model": source.digest(), "data": synspat.fingerprint(questions)}
    manifest = ranks.first(lambda: folders.claim("probe.json", args, inputs))
    extract(source, clips, args, device)
    ranks.barrier()
    if ranks.RANK > 0:
        return

    truth = gather_truth(clips, args)
    splits = {"train": truth.fold >= 0, "val": truth.fold < 0, "all": torch.ones(len(clips), dtype=torch.bool)}
    training = truth.valid & splits["train"][:, None]
    if len(truth.identity[training].unique()) < 2:
        raise UserError(f"almost no training object covers --threshold {args.threshold} of a token; lower it")
    metrics: folders.Json = {
        split: {"scenes": len({clip.scene_id for clip, keep in zip(clips, chosen, strict=True) if keep})}
        | {view: {name: [] for name in plots.LATENT_METRICS} for view in VIEWS}
        for split, chosen in splits.items()
    }
    bases = {}
    for layer in tqdm(range(source.backbone.depth), "scoring", unit="layer"):
        pooled = read_vectors(args.out, clips, "pooled", layer)  # (C, n, D)
        bases[f"layer_{layer}"] = identity_basis(pooled[training], truth.identity[training], args.basis_rank)
        for view, scores in score_layer(pooled, truth, args.basis_rank).items():
            for split, chosen in splits.items():
                for name, value in summarise(scores, truth, chosen).items():
                    metrics[split][view][name].append(value)
    with folders.atomic(args.out / "basis.safetensors") as scratch:
        save_file(bases, scratch)

    lora_layers, loss_layers = propose_band(metrics["train"]["spatial"]["ratio"])
    report = manifest | {
        "origin": source.origin, "resize": source.backbone.resize.rule, "split": args.split,
        "valid_share": int(truth.valid.sum()) / sum(len(clip.names) for clip in clips),
        "basis_rank": bases["layer_0"].shape[1], "lora_layers": lora_layers, "loss_layers": loss_layers,
        "metrics": metrics,
    }  # fmt: skip
    write_report(report | {"warnings": find_warnings(report)}, args)


# --- What each encoder finds similar to a region ---


def similarity(patches: Tensor, region: Image.Image) -> Tensor:
    """The cosine of every patch (h, w, C) with the mean patch of a 0/1 mask: (h, w)."""
    patches = patches.float().cpu()
    weights = topology.coverage([region], 1, (patches.shape[0], patches.shape[1]))[0, 0]  # (h*w,)
    return torch.cosine_similarity(patches, weights @ patches.flatten(0, 1) / weights.sum(), dim=2)


@torch.no_grad()
def roi(args: argparse.Namespace, device: torch.device) -> None:
    image, (x1, y1, x2, y2) = media.to_rgb(media.open_image(args.image)), args.box
    if not (x1 < x2 <= image.width and y1 < y2 <= image.height):
        raise UserError(f"--box needs X1 < X2 <= {image.width} and Y1 < Y2 <= {image.height}, the size of {args.image}")
    source = open_source(args.model, args.resize)
    backbone, mask = source.backbone, Image.new("L", image.size)
    mask.paste(1, (x1, y1, x2, y2))
    (view,), (region,) = backbone.resize([image]), backbone.resize([mask], Image.Resampling.NEAREST)
    if not region.getbbox():
        raise UserError(f"--resize {backbone.resize.rule} leaves nothing of --box; move it, or use --resize native")
    own = source.geometry if not args.geometry else None
    geometry = GeometryEncoder(own.weights if own else hub.Weights.find(args.geometry or VGGT))
    inputs = {"model": source.digest(), "geometry": geometry.weights.digest, "image": folders.digest(args.image)}
    folders.claim("roi.json", args, inputs)

    model, grid = Vlm(replace(source, geometry=None), device, args.dtype), backbone.grid(view.size)
    blocks, states = model.stock.get_submodule(backbone.blocks_path), []
    depths = sorted(set(three_depths(len(blocks))))
    with ExitStack() as hooks:
        for layer in depths:
            hooks.enter_context(
                blocks[layer].register_forward_hook(lambda block, inputs, output: states.append(output))
            )
        backbone.encode(model.stock, [view])
    vision = {layer: similarity(backbone.patch_map(x, grid), region) for layer, x in zip(depths, states, strict=True)}

    depths, patches = three_depths(geometry.depth), (2 * grid[0], 2 * grid[1])  # as in fusion
    geometry.load(device, model.dtype, depths[-1])
    states = [tokens[0, geometry.skip :].unflatten(0, patches) for tokens in geometry([view], patches, depths)]
    maps = {
        "geometry": {layer: similarity(x, region) for layer, x in zip(depths, states, strict=True)},
        "vision": vision,
    }

    with folders.atomic(args.out / "similarity.safetensors") as scratch:
        save_file({f"{name}_{layer}": values for name in maps for layer, values in maps[name].items()}, scratch)
    plots.similarity_maps(view, np.asarray(region), maps, args.out / "roi.png")
    print(f"Similarity maps: {args.out / 'roi.png'}")


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    with ranks.joined(args.device) as device:
        settle_dtype(args, device)
        if args.command == "layers":
            layers(args, device)
        elif ranks.RANK == 0:
            roi(args, device)


if __name__ == "__main__":
    cli.run(main)
