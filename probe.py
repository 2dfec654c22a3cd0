"""Find where a VLM keeps the 3D layout of a scene, and whether it uses it: Sections 3 and 4 of the topology paper.

layers          pool each object's tokens at every decoder layer, fit the directions that say which object it is, and
                measure what the vectors encode before and after those are removed. Its folder feeds train_dirichlet.py.
steer           push an object's tokens along a position probe's axis, and watch later layers and the answer
counterfactual  swap the objects' colours, or their places, and count the answers that flip
compare         put several `layers` folders on one plot, with paired differences
roi             for a box on an image, map what the geometry encoder and the vision tower find similar to it

    python probe.py layers --model Qwen/Qwen2.5-VL-7B-Instruct --data data/synspat --out out/probe
    python probe.py layers --model HuggingFaceTB/SmolVLM-256M-Instruct --data data/small --out out/probe \\
        --basis-rank 9 --threshold 0.15

Axes: C clips, n objects, L layers, T tokens, D the decoder's width.
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from topofuse import cli
from topofuse.common.weights import VGGT

# --- Settings ---

FOLDS = 5
LORA_BAND, LOSS_BAND = 9, 5  # layers, as in Appendix H


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str, model: bool = True, scenes: bool = True) -> Callable[..., object]:
        sub = commands.add_parser(name, description=purpose, help=purpose)
        sub.add_argument("--out", type=Path, required=name != "compare", help="folder to write")
        if model:
            cli.add_model_flags(sub, clips=scenes)
        if scenes:
            sub.add_argument("--data", type=Path, required=True, help="folder from render_scenes.py")
            sub.add_argument("--seed", type=cli.number(int, 0), default=0, help="sets the folds and random directions")
        return sub.add_argument

    add = command("layers", "metrics and the identity basis at every layer")
    add("--split", choices=["train", "val", "all"], default="all", help="scenes to show; report.json has all three")
    cli.add_pooling_flags(add)
    add("--basis", choices=["prototypes", "logistic"], default="prototypes", help="Eq. 5 or Appendix I.2")
    add("--basis-rank", type=cli.number(int, 1), help="identity directions to remove (default: all, 23 or 9)")
    add("--rank-sweep", type=cli.number(int, 1), nargs="*", default=[2, 4, 8, 9, 11, 16, 23], help="ranks to try too")
    add("--probe", type=Path, help="also score with this probe's basis, such as the base model's")
    add("--activations", type=Path, metavar="PROBE", help="analyse that folder's vectors again; needs no model")
    add("--show", nargs="*", metavar="SCENE", help="ids of scenes to draw (default: two validation scenes)")
    cli.add_max_skipped(add)

    add = command("steer", "does the model read the probe's direction?")
    add("--probe", type=Path, required=True, help="folder from `layers` on this model and data")
    add("--layer", type=cli.number(int, 0), help="push at its input (default: the best position probe, not the last)")
    add("--axis", choices=["x", "y", "right", "ahead"], default="x", help="of the world, or of the first camera")
    add(
        "--alphas",
        type=cli.number(float, -100, 100),
        nargs="+",
        default=[-0.3, -0.15, 0.15, 0.3],
        help="in scene widths",
    )
    add("--scenes", type=cli.number(int, 1), default=5, help="held-out scenes")
    add("--objects", type=cli.number(int, 1), default=3, help="per scene")
    add("--trajectory", type=cli.number(int, 0), default=0, help="world axes hold within one trajectory index")

    add = command("counterfactual", "do answers follow colours or places? Needs render_scenes.py --counterfactuals")
    cli.add_max_skipped(add)

    add = command("compare", "paired differences from the first probe", model=False, scenes=False)
    add("arms", nargs="+", metavar="PROBE", help="a folder, or NAME=FOLDER,FOLDER,... for the seeds of one arm")
    add("--split", choices=["train", "val", "all"], default="val", help="tuned models have seen the training scenes")
    add(
        "--view",
        choices=["raw", "spatial", "other"],
        default="spatial",
        help="which basis is removed: none, own, --probe's",
    )
    add("--layers", type=cli.layers, help="to average in the table (default: the first probe's loss layers)")

    add = command("roi", "Figure C of SpatialStack's supplement", scenes=False)
    add("--geometry", help=f"VGGT or DINOv2 by hub id or folder (default: a fused model's own, else {VGGT})")
    add("--image", type=Path, required=True, help="an image file")
    add(
        "--box", type=cli.number(int, 0), nargs=4, required=True, metavar=("X1", "Y1", "X2", "Y2"), help="in its pixels"
    )
    return parser.parse_args(argv)


if __name__ == "__main__":
    parse_args()  # answers --help, or a wrong flag, ahead of the slow imports

import numpy as np
import torch
from PIL import Image
from safetensors.numpy import load_file as load_arrays
from safetensors.numpy import save_file as save_arrays
from safetensors.torch import save_file
from scipy.linalg import orthogonal_procrustes
from torch import Tensor
from tqdm import tqdm

from topofuse.backbones.base import overlap
from topofuse.common import files, ranks
from topofuse.common.errors import UserError
from topofuse.common.json_files import Json
from topofuse.common.weights import Weights
from topofuse.data import answers
from topofuse.data.cameras import floor_axes
from topofuse.data.scenes import Clip, Question, by_clip, fingerprint_questions, read_file, read_questions
from topofuse.geometry import GeometryEncoder, three_depths
from topofuse.media.images import open_images, to_rgb
from topofuse.model import decoding
from topofuse.model.cache import Store
from topofuse.model.checkpoint import open_source
from topofuse.model.inputs import Sample, about_clip, answer_frame, ask_again
from topofuse.model.vlm import Vlm, settle_dtype
from topofuse.reports import probe_pages, stats
from topofuse.runs import activations, outputs
from topofuse.runs.ledger import Ledger, check_skipped
from topofuse.topology import pooling
from topofuse.topology.basis import identity_basis, remove_basis
from topofuse.topology.maps import map_metrics
from topofuse.topology.probes import Truth, probe_metrics, ridge

# --- layers ---


def extract(
    args: argparse.Namespace, clips: list[Clip], inputs: dict[str, str], device: torch.device
) -> tuple[Json, Json]:
    """Store every clip's object vectors, one forward pass each. Returns the manifest, and how they were made."""
    settings = {name: getattr(args, name) for name in ("pool", "threshold", "frames", "resize", "clips_as")}
    if args.activations:
        older = activations.read_report(args.activations)
        if older["inputs"]["data"] != inputs["data"]:
            raise UserError(f"--activations {args.activations} was made from other --data")
        for name, value in settings.items():
            if value not in (None, older["extraction"][name]):
                raise UserError(
                    f"--activations holds vectors made with {name} {older['extraction'][name]}, not {value}"
                )
        args.activations, made = activations.stored_in(args.activations, older), older["extraction"]
        inputs |= {"model": older["inputs"]["model"], "activations": files.digest(made)}
    else:
        source = open_source(args.model, args.resize, args.clips_as)
        inputs["model"], backbone = source.digest(), source.backbone
        args.pool, args.threshold = args.pool or "mask", 0.3 if args.threshold is None else args.threshold
        made = settings | {"pool": args.pool, "threshold": args.threshold}
        made |= {"resize": backbone.resize.rule, "clips_as": backbone.clips_as, "depth": backbone.depth}
        made |= {"model": source.weights.hub_id if source.weights.hub_id == args.model else Path(args.model).name}
        made |= {"origin": source.origin, "tuned": source.tuned_from is not None}
    if args.probe and any(activations.read_report(args.probe)["extraction"][k] != made[k] for k in ("origin", "pool")):
        raise UserError(f"--probe {args.probe} was made for another model or pooling")
    manifest = outputs.claim_together("probe.json", args, inputs)

    todo = [clip for clip in clips[ranks.RANK :: ranks.WORLD] if activations.lacking(args.out, clip)]
    if todo and not args.activations:
        model = Vlm(source, device, args.dtype, Store.of(args))
        for clip in tqdm(todo, "pooling", unit="clip", disable=ranks.RANK > 0):
            try:  # no question: it would come after the tokens that are pooled, and attention is causal
                sample = pooling.scene_sample(backbone, clip, args.frames, args.pool, args.threshold)
            except UserError as error:
                activations.skip(args.out, clip, backbone.depth, backbone.width, str(error))
            else:
                activations.write(args.out, clip, *model.pool_objects(sample, range(backbone.depth)))
    ranks.barrier()
    return manifest, made


def score_layer(
    pooled: Tensor, truth: Truth, fold: Tensor, bases: Callable[[Tensor], dict[str, Tensor | None]]
) -> dict[str, dict[str, Tensor]]:
    """Each metric's (C, 2) tally from vectors (C, n, D), under each basis that `bases` fits on the objects it is given.

    No clip is scored with a basis or probe that has seen its scene: those come from the training scenes of the other
    folds. Validation scenes are fold -1. On its own scenes a basis also removes position, mistaking it for identity.
    """
    scores: dict[str, dict[str, Tensor]] = defaultdict(
        lambda: defaultdict(lambda: pooled.new_zeros(len(pooled), 2).double())
    )
    for index in fold.unique():
        held = fold == index
        fit, test = truth.valid & (~held & (fold >= 0))[:, None], truth.valid & held[:, None]  # (C, n)
        if fit.sum() < 3 or not test.any():
            continue
        for view, basis in bases(fit).items():
            for name, tally in map_metrics(pooled[held], truth.coords[held], truth.valid[held], basis).items():
                scores[view][name][held] = tally
            for name, tally in probe_metrics(remove_basis(pooled, basis), truth, fit, test).items():
                scores[view][name] += tally
    return scores


def propose_band(ratios: np.ndarray) -> tuple[list[int], list[int]]:
    """The LoRA band and the loss layers, both centred where the loss layers' mean ratio is lowest (Section 5.3)."""
    values, depth = np.nan_to_num(ratios, nan=1.0), len(ratios)
    lora, loss = min(LORA_BAND, depth), min(LOSS_BAND, depth)
    margin = (lora - loss) // 2
    start = min(range(depth - lora + 1), key=lambda first: values[first + margin : first + margin + loss].mean())
    return list(range(start, start + lora)), list(range(start + margin, start + margin + loss))


def recovered_map(z: Tensor, true: np.ndarray) -> np.ndarray:
    """Eq. 7 for one scene: the first two components of (n, D), laid over the true places (n, 2) without bending."""
    u, s, _ = torch.linalg.svd((z - z.mean(0)).double(), full_matrices=False)
    points = (u * s)[:, :2].numpy()
    turn, fit = orthogonal_procrustes(points, true - true.mean(0))
    return points @ turn * fit / max((points**2).sum(), 1e-30) + true.mean(0)


def find_warnings(report: Json) -> list[str]:
    warnings = [f"left out {name}: {reason}" for name, reason in report["skipped"].items()]
    if report["valid_share"] < 0.7:
        warnings.append(f"only {report['valid_share']:.0%} of the objects could be pooled; lower --threshold")
    before, after = (report["summary"]["all"][view]["position_r2"]["value"] for view in ("raw", "spatial"))
    if before is not None and after is not None and after < before - 0.01:
        warnings.append(
            f"removing the basis lowers position R² from {before:.2f} to {after:.2f}, so it erases position too; "
            "use more scenes, and keep --basis-rank at most 9, the directions that colour and shape span"
        )
    for split, views in report["summary"].items():
        if lacking := [name for name, result in views["spatial"].items() if result["value"] is None]:
            warnings.append(f"too few valid objects in the split {split!r} for {', '.join(lacking)}; reported as null")
    return warnings


def layers(args: argparse.Namespace, device: torch.device) -> None:
    questions = read_questions(args.data, "all")
    clips = list(by_clip(questions))
    scenes = {clip.scene_id: clip.split for clip in clips}
    if unknown := set(args.show or []) - scenes.keys():
        raise UserError(f"--show: {args.data} has no scene {min(unknown)}")
    other = activations.read_report(args.probe) if args.probe else {}
    their_bases = activations.read_bases(args.probe) if other else []
    inputs = {"data": fingerprint_questions(questions)}
    inputs["probe"] = files.digest(*(basis.numpy().tobytes() for basis in their_bases))
    manifest, made = extract(args, clips, inputs, device)
    if ranks.RANK > 0:
        return

    store, number = args.activations or args.out, {scene: index for index, scene in enumerate(scenes)}
    skipped = {clip.id: reason for clip in clips if (reason := activations.lacking(store, clip))}
    check_skipped(skipped, len(clips), "clips", args.max_skipped)
    truth = Truth.of(clips, activations.read(store, clips, None).to(device))
    is_val = np.array([split == "val" for split in scenes.values()])
    splits = {"train": ~is_val, "val": is_val, "all": is_val | ~is_val}
    dealt = np.full(len(scenes), -1)
    dealt[~is_val] = np.random.default_rng(args.seed).permutation(len(scenes) - is_val.sum()) % FOLDS
    scene_of = torch.tensor([number[clip.scene_id] for clip in clips], device=device)
    fold = torch.from_numpy(dealt).to(device)[scene_of]
    training = truth.valid & (fold >= 0)[:, None]
    if training.sum() < 3:
        raise UserError(f"almost no training object covers --threshold {made['threshold']} of a token; lower it")

    def by_scene(scores: dict[str, Tensor], name: str) -> np.ndarray:  # (C, 2) -> (scenes, 2)
        return scores[name].new_zeros(len(scenes), 2).index_add(0, scene_of, scores[name]).cpu().numpy()

    def fitted(pooled: Tensor, fit: Tensor, rank: int | None) -> Tensor:
        return identity_basis(pooled[fit], truth.color[fit], truth.shape[fit], args.basis, rank)

    def fitted_by_other(layer: int, fit: Tensor) -> Tensor:
        if other["inputs"]["data"] != inputs["data"]:
            return their_bases[layer].to(device)
        # Its stored basis has seen these very scenes, so it is fitted again from its vectors, fold by fold.
        theirs, flags = activations.stored_in(args.probe, other), other["flags"]
        vectors, valid = (activations.read(theirs, clips, part).to(device) for part in (layer, None))
        fit = fit & valid
        return identity_basis(vectors[fit], truth.color[fit], truth.shape[fit], flags["basis"], flags["basis_rank"])

    views = ["raw", "spatial", "other"][: 3 if other else 2]
    names = [*probe_pages.METRICS, *(f"world_r2_t{k}" for k in truth.trajectory.unique().tolist())]
    tallies = {view: {name: np.zeros((made["depth"], len(scenes), 2)) for name in names} for view in views}
    bases = []
    for layer in tqdm(range(made["depth"]), "scoring", unit="layer"):
        pooled = activations.read(store, clips, layer).to(device)  # (C, n, D); one layer at a time
        bases.append(fitted(pooled, training, args.basis_rank).cpu())

        def each_view(fit: Tensor, pooled: Tensor = pooled, layer: int = layer) -> dict[str, Tensor | None]:
            theirs = {"other": fitted_by_other(layer, fit)} if other else {}
            return {"raw": None, "spatial": fitted(pooled, fit, args.basis_rank), **theirs}

        for view, scores in score_layer(pooled, truth, fold, each_view).items():
            for name in names:
                tallies[view][name][layer] = by_scene(scores, name)
    lora_layers, loss_layers = propose_band(stats.quotients(tallies["spatial"]["ratio"], 1.0 * ~is_val))

    # Appendix E.1: the same scores at the band's centre, with fewer and more directions removed.
    centre = loss_layers[len(loss_layers) // 2]
    pooled = activations.read(store, clips, centre).to(device)
    tried = sorted({min(rank, fitted(pooled, training, None).shape[1]) for rank in args.rank_sweep})

    def each_rank(fit: Tensor) -> dict[str, Tensor | None]:
        whole = fitted(pooled, fit, None)
        return {str(rank): whole[:, :rank] for rank in tried}

    swept, chosen = score_layer(pooled, truth, fold, each_rank), splits[args.split]
    sweep = {name: [stats.estimate(by_scene(swept[str(rank)], name)[chosen]) for rank in tried] for name in names}

    def for_all(describe: Callable[[np.ndarray], object]) -> Json:  # of an (L, scenes, 2) tally
        return {
            split: {view: {name: describe(tally[:, keep]) for name, tally in tallies[view].items()} for view in views}
            for split, keep in splits.items()
        }

    report = manifest | {
        "extraction": made, "split": args.split, "scenes": {split: int(keep.sum()) for split, keep in splits.items()},
        "valid_share": int(truth.valid.sum()) / sum(len(clip.names) for clip in clips),
        "basis_rank": bases[centre].shape[1], "lora_layers": lora_layers, "loss_layers": loss_layers,
        "summary": for_all(lambda tally: stats.estimate(tally[loss_layers])),
        "metrics": for_all(lambda tally: [stats.estimate(layer) for layer in tally]),
        "rank_sweep": {"layer": centre, "ranks": tried, "metrics": sweep} if tried else None, "scene_splits": scenes,
        "skipped": skipped,
    }  # fmt: skip
    report["warnings"] = find_warnings(report)
    with files.atomic(args.out / "basis.safetensors") as scratch:
        save_file({f"layer_{layer}": basis for layer, basis in enumerate(bases)}, scratch)
    with files.atomic(args.out / "scores.safetensors") as scratch:
        save_arrays({f"{view}/{name}": tallies[view][name] for view in views for name in names}, scratch)
    files.write_json(args.out / "report.json", report)

    figures: dict[str, Path] = {}
    for index in sorted(range(len(clips)), key=lambda i: (clips[i].split != "val", -int(truth.valid[i].sum()))):
        clip, valid = clips[index], truth.valid[index].nonzero()[:, 0].tolist()
        wanted = len(figures) < 2 if args.show is None else clip.scene_id in args.show
        if wanted and clip.scene_id not in figures and len(valid) >= 3:
            vectors = (
                remove_basis(activations.read(store, [clip], i)[0, valid], basis) for i, basis in enumerate(bases)
            )
            maps = [recovered_map(z, np.array(clip.coords)[valid, :2]) for z in vectors]
            path = args.out / f"scene-{number[clip.scene_id]}.png"
            figures[clip.scene_id] = probe_pages.scene_maps(clip, clip.frames(made["frames"]), valid, maps, path)
    probe_pages.layers_page(args.out, report, figures)


# --- steer: Appendix C ---


def steering_question(clip: Clip, axis: str, pushed: int, other: int) -> str:
    """A question that a push along +axis makes more true: the first camera's relation that is nearest to that axis."""
    step = np.array([[0.0, 0, 0], [axis == "x", axis == "y", 0]])
    moved = np.diff(floor_axes(step, clip.first_camera()[1]), axis=0)[0] + [axis == "right", axis == "ahead"]
    relation = max(answers.RELATIONS, key=lambda name: moved[answers.RELATIONS[name][0]] * answers.RELATIONS[name][1])
    return f"Is the {clip.names[pushed]} {relation} the {clip.names[other]}?"


@torch.no_grad()
def pushed_pass(model: Vlm, sample: Sample, index: int, pushes: Tensor, later: list[int]) -> tuple[Tensor, Tensor]:
    """Add each of `pushes` (P, D) to one object's tokens at the input of layer later[0].

    Returns the object's vector at the output of each later layer (layers, P, D), and logit(yes) - logit(no) (P,).
    """
    batch = model.collate([sample] * len(pushes))
    weights = batch.objects.weights[:, index, None]  # (P, 1, T)
    added = ((weights.mT > 0) * pushes.to(model.device)[:, None]).to(model.dtype)  # (P, T, D)
    with model.decoder.layers[later[0]].register_forward_pre_hook(lambda _, inputs: (inputs[0] + added, *inputs[1:])):
        hidden, states = model.states(batch, later)
    lead, margin = answer_frame(model.backbone)[0], []
    for words in (("yes", "Yes"), ("no", "No")):  # in float32: bf16 logits move in steps larger than the effect
        tokens = list({model.backbone.tokenizer.encode(lead + word, add_special_tokens=False)[0] for word in words})
        margin.append((hidden[:, -1].float() @ model.stock.lm_head.weight[tokens].float().T).logsumexp(1))
    yes, no = margin
    return torch.stack([(weights @ states[layer].float())[:, 0] for layer in later]).cpu(), (yes - no).cpu()


def steer(args: argparse.Namespace, device: torch.device) -> None:
    questions, probed = read_questions(args.data, "all"), activations.read_report(args.probe)
    made, store = probed["extraction"], activations.stored_in(args.probe, probed)
    source = open_source(args.model, args.resize, args.clips_as, defaults=(made["resize"], made["clips_as"]))
    inputs = {"model": source.digest(), "data": fingerprint_questions(questions)}
    if any(probed["inputs"][name] != inputs[name] for name in inputs) or args.frames not in (None, made["frames"]):
        raise UserError(f"--probe {args.probe} was made for another model, preprocessing or --data")
    clips = [clip for clip in by_clip(questions) if clip.trajectory == args.trajectory]
    if len(clips) < args.scenes + 3:
        raise UserError(
            f"trajectory {args.trajectory} has {len(clips)} clips; --scenes {args.scenes} leaves too few to fit on"
        )
    in_world, args.alphas = args.axis in ("x", "y"), sorted(set(args.alphas))
    if args.layer is None:
        scores = probed["metrics"]["train"]["raw"][f"world_r2_t{args.trajectory}" if in_world else "position_r2"]
        args.layer = max(range(max(len(scores) - 1, 1)), key=lambda layer: scores[layer]["value"] or -np.inf)
    source.backbone.check_layers("--layer", [args.layer])
    manifest = outputs.claim_together("steer.json", args, inputs | {"probe": files.digest(made)})

    # Probes for coordinates that are centred in each scene and divided by its width. The last scenes are held out.
    truth, axis = Truth.of(clips, activations.read(store, clips, None)), int(args.axis in ("y", "ahead"))
    targets = torch.zeros(*truth.valid.shape, 3)
    for c, clip in enumerate(clips):
        xyz = (truth.coords if in_world else torch.cat([truth.floor, truth.coords[..., 2:]], 2))[c, : len(clip.names)]
        targets[c, : len(xyz)] = (xyz - xyz.mean(0)) / (xyz.amax(0) - xyz.amin(0)).max()
    held = torch.arange(len(clips)) >= len(clips) - args.scenes
    fit = truth.valid & (~held & torch.tensor([clip.split == "train" for clip in clips]))[:, None]
    later = list(range(args.layer, made["depth"]))
    probes = [ridge(activations.read(store, clips, i)[fit].to(device), targets[fit].to(device)) for i in later]
    readers = torch.stack([weights.cpu() for weights, _ in probes])  # (layers, D, 3)
    inverse = torch.linalg.pinv(readers[0])  # (3, D): row a moves readout a by one, and the others not at all

    trials = {
        f"{clips[c].scene_id}/{clips[c].names[i]}": (c, i, valid[(k + 1) % len(valid)])
        for c in held.nonzero()[:, 0].tolist()
        for valid in [truth.valid[c].nonzero()[:, 0].tolist()]
        for k, i in enumerate(valid[: args.objects] if len(valid) > 1 else [])
    }
    if not trials:
        raise UserError(f"no held-out scene has two valid objects in {args.probe}; lower its --threshold")
    ledger, alphas = Ledger(args.out / "trials.jsonl", list(trials)), torch.tensor(args.alphas)
    todo = [name for name in list(trials)[ranks.RANK :: ranks.WORLD] if name not in ledger.done]
    model = Vlm(source, device, args.dtype, Store.of(args))
    for name in tqdm(todo, "steering", unit="object", disable=ranks.RANK > 0):
        c, index, other = trials[name]
        noise = torch.from_numpy(np.random.default_rng([args.seed, c, index]).standard_normal(len(inverse[0])))
        null = noise - noise @ readers[0] @ inverse  # the control: as long, and unreadable to this layer's probe
        directions = torch.stack([inverse[axis], null * inverse[axis].norm() / null.norm()])
        pushes = torch.cat([0 * null[None], (directions[:, None] * alphas[:, None]).flatten(0, 1)])  # (1 + 2A, D)
        question = steering_question(clips[c], args.axis, index, other)
        sample = pooling.scene_sample(
            model.backbone, clips[c], made["frames"], made["pool"], made["threshold"], question
        )
        vectors, margin = pushed_pass(model, sample, index, pushes.float(), later)
        shift = ((vectors[:, 1:] - vectors[:, :1]).double() @ readers).unflatten(1, (2, -1))  # (layers, 2, A, 3)
        change = {
            "readout": shift.permute(1, 2, 0, 3).tolist(),
            "margin": (margin[1:] - margin[0]).view(2, -1).tolist(),
        }
        size = float(pushes.norm(dim=1).max() / vectors[0, 0].norm())
        ledger.append({"id": name, "scene_id": clips[c].scene_id, "question": question, "size": size} | change)
    rows = list(ledger.collect().values())
    if ranks.RANK > 0:
        return

    readout, margins = (
        np.array([r["readout"] for r in rows]),
        np.array([r["margin"] for r in rows]),
    )  # (trials, 2, A, ...)
    scenes, a = [row["scene_id"] for row in rows], np.array(args.alphas)

    def mean(values: np.ndarray) -> Json:
        return stats.estimate(stats.tally(scenes, values))

    def slope(values: np.ndarray) -> Json:  # of (trials, A) against the push, through zero
        return mean(values @ a / max(a @ a, 1e-30))

    effects = {
        direction: {
            "readout_by_alpha": [mean(values) for values in readout[:, d, :, 0, axis].T],
            "margin_by_alpha": [mean(values) for values in margins[:, d].T],
            "slope_by_layer": [slope(readout[:, d, :, i, axis]) for i in range(len(later))],
            "off_axis_slope": slope(readout[:, d, :, 0, 1 - axis]),
            "sign_share": mean((readout[:, d, :, 0, axis] * a > 0).mean(1)),
            "margin_slope": slope(margins[:, d]),
        }
        for d, direction in enumerate(("axis", "null"))
    }
    test = truth.valid & held[:, None]
    predicted = activations.read(store, clips, args.layer)[test].double() @ readers[0] + probes[0][1].cpu()
    r2 = 1 - (predicted - targets[test])[:, axis].square().sum() / targets[test][:, axis].square().sum()
    report = manifest | {
        "layer": args.layer, "layers": later, "axis": args.axis, "alphas": args.alphas, "trials": len(rows),
        "scenes": len(set(scenes)), "probe_r2": stats.finite(r2), "effects": effects,
        "largest_push": float(np.median([row["size"] for row in rows])),
        "margin_slope_over_control": slope(margins[:, 0] - margins[:, 1]),
    }  # fmt: skip
    files.write_json(args.out / "results.json", report)
    probe_pages.steer_page(args.out, report)


# --- counterfactual: Appendix B ---


def counterfactual(args: argparse.Namespace, device: torch.device) -> None:
    if not (args.data / "counterfactuals.jsonl").is_file():
        raise UserError(f"--data {args.data} has no swapped scenes; render it with --counterfactuals 50")
    asked: dict[str, Question] = {}
    facts = read_file(args.data / "counterfactuals.jsonl", "val", asked)
    variants = Counter(fact.get("original_id") for fact in facts)
    if partial_groups := [name for name, count in variants.items() if count != 4]:
        raise UserError(
            f"{args.data}/counterfactuals.jsonl must have four variants of the question {partial_groups[0]}"
        )
    source = open_source(args.model, args.resize, args.clips_as)
    inputs = {"model": source.digest(), "data": fingerprint_questions(list(asked.values()))}
    manifest = outputs.claim_together("counterfactual.json", args, inputs)
    ledger = Ledger(args.out / "replies.jsonl", list(asked))
    clips = list(by_clip(asked.values()).items())[ranks.RANK :: ranks.WORLD]
    model, skipped = Vlm(source, device, args.dtype, Store.of(args)), {}
    for clip, questions in tqdm(clips, "answering", unit="clip", disable=ranks.RANK > 0):
        if any(question.id not in ledger.done for question in questions):
            try:
                seen = about_clip(model.backbone, clip.frames(args.frames), "")
                prompts = [ask_again(model.backbone, seen, question.text) for question in questions]
            except UserError as error:
                skipped[clip.scene_id] = str(error)  # with all its variants, since a flip needs them all
                continue
            replies = decoding.generate_shared(model, prompts, answers.reply_tokens(source.baseline))
            for question, reply in zip(questions, replies, strict=True):
                ledger.append({"id": question.id, "reply": reply, "choice": answers.choice(question, reply)})
    done, skipped = ledger.collect(), ranks.merged(skipped)
    check_skipped(skipped, len({q.clip.scene_id for q in asked.values()}), "scenes", args.max_skipped)
    if ranks.RANK > 0:
        return

    # A flip is a change of option (yes or no; first or second), so that it can be counted across changed names.
    groups: dict[str, dict[str, Json]] = defaultdict(dict)
    for fact, question in zip(facts, asked.values(), strict=True):
        if question.clip.scene_id not in skipped:
            truth = answers.choice(question, question.answer)
            groups[fact["original_id"]][fact["variant"]] = fact | done[question.id] | {"truth": truth}
    events = [
        {
            "color_flip": g["color_swap"]["choice"] != g["original"]["choice"],
            "missing_object": g["color_swap"]["answer"] == "none",
            "color_flip_remapped": g["color_swap_remapped"]["choice"] != g["original"]["choice"],
            "position_flip": g["position_swap"]["choice"] != g["original"]["choice"],
            "position_true_flip": g["position_swap"]["truth"] != g["original"]["truth"],
            "accuracy": g["original"]["choice"] == g["original"]["truth"],
            "first_option": g["original"]["choice"] == 0,
            "unparsed": g["original"]["choice"] is None,
        }
        for g in groups.values()
    ]
    scenes, kinds = (np.array([g["original"][key] for g in groups.values()]) for key in ("scene_id", "kind"))
    rates = {
        kind: {
            key: stats.estimate(stats.tally(scenes[keep], np.array([e[key] for e in events])[keep]))
            for key in events[0]
        }
        for kind in [*sorted(set(kinds.tolist())), "all"]
        for keep in [(kinds == kind) | (kind == "all")]
    }
    trained_on = set(scenes) & {question.clip.scene_id for question in read_questions(args.data, "train")}
    report = manifest | {"questions": len(groups), "scenes": len(set(scenes)), "rates": rates}
    report |= {"training_scenes": len(trained_on), "tuned": source.tuned_from is not None, "skipped": skipped}
    files.write_json(args.out / "results.json", report)
    probe_pages.counterfactual_page(args.out, report)


# --- compare ---


def compare(args: argparse.Namespace) -> None:
    arms = cli.arms(args.arms)
    reports = {folder: activations.read_report(folder) for seeds in arms.values() for folder in seeds}
    first = next(iter(reports.values()))
    for folder, report in reports.items():
        if (report["inputs"]["data"], report["extraction"]["depth"]) != (
            first["inputs"]["data"],
            first["extraction"]["depth"],
        ):
            raise UserError(f"{folder} differs from the first probe in its --data or its number of layers")
        if args.view not in report["summary"]["all"]:
            raise UserError(f"--view other: {folder} was made without --probe")

    def settings(folder: Path) -> Json:
        made, flags = reports[folder]["extraction"], reports[folder]["flags"]
        pooled = {key: made[key] for key in ("pool", "threshold", "frames", "resize", "clips_as")}
        return pooled | {key: flags[key] for key in ("basis", "basis_rank")}

    warnings = []
    for name, seeds in arms.items():
        if any(settings(folder) != settings(seeds[0]) for folder in seeds):
            raise UserError(f"the probes of {name} were made with different settings, so they are not seeds of one arm")
        changed = settings(seeds[0]).items() - settings(next(iter(reports))).items()
        warnings += [f"{name} differs from the first probe in having {key} {value}" for key, value in sorted(changed)]
    chosen = args.layers or first["loss_layers"]
    if max(chosen) >= first["extraction"]["depth"]:
        raise UserError(f"--layers names layer {max(chosen)}, and the probes have {first['extraction']['depth']}")
    content = files.digest(list(arms), *(folder / "scores.safetensors" for folder in reports))
    args.out = (
        args.out
        or next(iter(reports)).resolve().parent / f"compare-{files.digest(content, args.split, args.view, chosen)[:8]}"
    )
    manifest = outputs.claim("compare.json", args, {"arms": content})

    keep = np.array([args.split in ("all", split) for split in first["scene_splits"].values()])
    draws = stats.resamples(int(keep.sum()))
    results: Json = {}
    baseline: dict[str, np.ndarray] = {}
    for name, seeds in arms.items():
        stored = [load_arrays(folder / "scores.safetensors") for folder in seeds]
        arm = results.setdefault(name, {"seeds": len(seeds), "curves": {}, "summary": {}, "difference": {}})
        for metric in probe_pages.METRICS:
            tally = np.stack([arrays[f"{args.view}/{metric}"][:, keep] for arrays in stored])  # (seeds, L, scenes, 2)
            values = stats.quotients(tally[:, chosen], draws).mean(1)  # (seeds, draws)
            arm["curves"][metric] = [stats.estimate(layer) for layer in tally.swapaxes(0, 1)]
            arm["summary"][metric] = stats.estimate(tally[:, chosen])
            arm["difference"][metric] = stats.paired(values, baseline.setdefault(metric, values), keep.sum())
    report = manifest | {
        "split": args.split,
        "view": args.view,
        "layers": chosen,
        "scenes": int(keep.sum()),
        "warnings": warnings,
        "arms": results,
    }
    files.write_json(args.out / "results.json", report)
    probe_pages.compare_page(args.out, report)


# --- roi ---


def similarity(patches: Tensor, region: Image.Image, seen: float) -> Tensor:
    """The cosine of every patch (h, w, C) with the mean patch of a 0/1 mask: (h, w)."""
    patches, mask = patches.float().cpu(), torch.tensor(np.asarray(region)).float()
    weights = overlap(patches.shape[0], region.height, seen) @ mask @ overlap(patches.shape[1], region.width, seen).T
    return torch.cosine_similarity(patches, (weights[..., None] * patches).sum((0, 1)), dim=2)


@torch.no_grad()
def roi(args: argparse.Namespace, device: torch.device) -> None:
    (image,), (x1, y1, x2, y2) = open_images([args.image], to_rgb), args.box
    if not (x1 < x2 <= image.width and y1 < y2 <= image.height):
        raise UserError(f"--box needs X1 < X2 <= {image.width} and Y1 < Y2 <= {image.height}, the size of {args.image}")
    source = open_source(args.model, args.resize)
    backbone, mask = source.backbone, Image.new("L", image.size)
    mask.paste(1, (x1, y1, x2, y2))
    (view,), (region,) = backbone.view([image], False), backbone.view([mask], False, masks=True)
    if not region.getbbox():
        raise UserError(f"--resize {backbone.resize.rule} leaves nothing of --box; move it, or use --resize native")
    own = source.geometry if not args.geometry else None
    geometry = GeometryEncoder(own.weights if own else Weights.find(args.geometry or VGGT))
    inputs = {"model": source.digest(), "geometry": geometry.weights.digest, "image": files.digest(args.image)}
    outputs.claim("roi.json", args, inputs)

    model, layout = Vlm(replace(source, geometry=None), device, args.dtype), backbone.layout(view.size, 1, False)
    blocks, states = model.stock.get_submodule(backbone.blocks_path), []
    depths = sorted(set(three_depths(len(blocks))))
    with ExitStack() as hooks:
        for layer in depths:
            hooks.enter_context(blocks[layer].register_forward_hook(lambda _, inputs, output: states.append(output)))
        backbone.encode(model.stock, [view], layout)
    features = {
        "geometry": {},
        "vision": {i: backbone.patch_map(x, layout) for i, x in zip(depths, states, strict=True)},
    }

    depths, patches = three_depths(geometry.depth), (2 * layout.grid[0], 2 * layout.grid[1])  # as in fusion
    geometry.load(device, model.dtype, depths[-1])
    for layer, tokens in zip(depths, geometry([view], patches, depths, backbone.seen), strict=True):
        features["geometry"][layer] = tokens[0, geometry.skip :].unflatten(0, patches)
    maps = {
        name: {i: similarity(x, region, backbone.seen) for i, x in found.items()} for name, found in features.items()
    }
    with files.atomic(args.out / "similarity.safetensors") as scratch:
        save_file({f"{name}_{layer}": values for name in maps for layer, values in maps[name].items()}, scratch)
    probe_pages.similarity_maps(view, np.asarray(region), maps, args.out / "roi.png")
    print(f"Similarity maps: {args.out / 'roi.png'}")


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    if args.command == "compare":
        return compare(args)
    with ranks.joined(args.device) as device:
        settle_dtype(args, device)
        if args.command != "roi" or ranks.RANK == 0:
            {"layers": layers, "steer": steer, "counterfactual": counterfactual, "roi": roi}[args.command](args, device)


if __name__ == "__main__":
    cli.run(main)
