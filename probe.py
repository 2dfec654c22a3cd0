"""Find where a VLM keeps the 3D layout of a scene, and whether it uses it: Sections 3 and 4 of the topology paper.

layers          pool each object's tokens at every decoder layer, fit the directions that say which object it is, and
                measure what the vectors encode before and after those are removed, beside the controls that tell a 3D
                map from a flat picture. Its folder feeds train_dirichlet.py.
steer           push an object's tokens as if it had moved, and watch later layers and the answer
counterfactual  swap the objects' colours, or their places, and count the answers that flip
compare         put several `layers` folders on one plot, with paired differences
roi             for a box on an image, map what the geometry encoder and the vision tower find similar to it

    python probe.py layers --model Qwen/Qwen2.5-VL-7B-Instruct --data data/rooms --out out/probe
    python probe.py layers --model HuggingFaceTB/SmolVLM-256M-Instruct --data data/small --out out/probe \\
        --threshold 0.15

Axes: C clips, n objects, L layers, D the decoder's width. A tally is a numerator and a denominator, (..., 2).
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from topofuse import cli

# --- Settings ---

FOLDS = 5
LORA_BAND = 9  # layers, as in Appendix H
LOSS_BAND = 5


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str, model: bool = True, scenes: bool = True) -> cli.Parser:
        manifest = "probe.json" if name == "layers" else f"{name}.json"
        sub = commands.add_parser(name, description=purpose, help=purpose, manifest=manifest)
        sub.add_argument("--out", type=Path, required=name != "compare", help="folder to write")
        if model:
            cli.add_model_flags(sub, clips=scenes)
        if scenes:
            sub.add_argument("--data", type=Path, required=True, help="folder from import_scans.py or render_scenes.py")
            sub.add_argument("--seed", type=cli.COUNT, default=0, help="sets the folds and whatever is drawn at random")
        return sub

    sub = command("layers", "metrics and the identity basis at every layer")
    add = sub.add_argument
    add("--split", choices=["train", "val", "all"], default="all", help="scenes to show; report.json has all three")
    cli.add_pooling_flags(add)
    add(
        "--basis",
        choices=["prototypes", "logistic", "adjusted"],
        default="adjusted",
        help="the paper's class means (Eq. 5) or classifier weights (Appendix I.2), or what the labels add once "
        "position is accounted for",
    )
    add("--basis-rank", type=cli.POSITIVE, help="identity directions to remove (default: all)")
    add("--rank-sweep", type=cli.POSITIVE, nargs="*", default=[2, 4, 8, 9, 11, 16, 23], help="ranks to try too")
    add("--probe", type=Path, help="also score with this probe's basis, such as the base model's")
    add("--activations", type=Path, metavar="PROBE", help="analyse that folder's vectors again; needs no model")
    add("--show", nargs="*", metavar="SCENE", help="ids of scenes to draw (default: two validation scenes)")
    cli.add_max_skipped(add)
    sub.no_effect(
        "--model --code --dtype --cache-dir --cache-size --geometry-control",
        "with --activations, which needs no model",
        lambda args: args.activations,
    )
    sub.no_effect(
        "--basis --basis-rank --rank-sweep", "on tokens, which have no identity", lambda args: args.pool == "tokens"
    )
    sub.no_effect("--threshold", "without --pool mask", lambda args: args.pool != "mask")

    add = command("steer", "does the answer follow a push to an object's vector?").add_argument
    add("--probe", type=Path, required=True, help="folder from `layers` on this model and data")
    add(
        "--direction",
        choices=["probe", "displacement"],
        default="probe",
        help="the shortest push that moves the probe's readout, or the change that a real displacement makes",
    )
    add("--layer", type=cli.COUNT, help="push at its input (default: the best position probe, not the last)")
    add(
        "--axis",
        choices=["x", "y", "right", "ahead"],
        help="of the world, or of the first camera (default: x for rendered scenes, else right)",
    )
    add(
        "--alphas",
        type=cli.number(float, -100, 100),
        nargs="+",
        default=[-0.3, -0.15, 0.15, 0.3],
        help="in scene widths",
    )
    add("--scenes", type=cli.POSITIVE, default=5, help="held-out scenes")
    add("--objects", type=cli.POSITIVE, default=3, help="per scene")
    add("--trajectory", type=cli.COUNT, default=0, help="world axes hold within one trajectory index")

    sub = command("counterfactual", "do answers follow colours or places? Needs render_scenes.py --counterfactuals")
    cli.add_max_skipped(sub.add_argument)
    sub.no_effect("--seed", "on counterfactuals, where nothing is drawn", lambda args: args.geometry_control == "none")

    add = command("compare", "paired differences from the first probe", model=False, scenes=False).add_argument
    add("arms", nargs="+", metavar="PROBE", help="a folder, or NAME=FOLDER,FOLDER,... for the seeds of one arm")
    add("--split", choices=["train", "val", "all"], default="val", help="tuned models have seen the training scenes")
    add(
        "--view", choices=["raw", "spatial", "other"], default="spatial", help="the basis removed: none, own, --probe's"
    )
    add("--layers", type=cli.layers, help="to average in the table (default: the first probe's loss layers)")

    add = command("roi", "Figure C of SpatialStack's supplement", scenes=False).add_argument
    add(
        "--geometry",
        type=cli.folder_or_id,
        help="a geometry encoder by hub id or folder (default: a fused model's own, else VGGT-1B)",
    )
    add("--image", type=Path, required=True, help="an image file")
    add("--box", type=cli.COUNT, nargs=4, required=True, metavar=("X1", "Y1", "X2", "Y2"), help="in its pixels")
    return parser.parse_args(argv)


if __name__ == "__main__":
    cli.before_imports(parse_args)  # answers --help, or a wrong flag, ahead of the slow ones

import numpy as np
import torch
from PIL import Image
from safetensors.numpy import save_file as save_arrays
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm

from topofuse.benchmarks import synspat
from topofuse.cache.store import TensorCache
from topofuse.common import files, outputs, ranks
from topofuse.common.devices import pick_dtype
from topofuse.common.errors import UserError, explain, warn
from topofuse.common.json_files import Json
from topofuse.common.migrations import began_before, read_otherwise
from topofuse.common.outputs import Ledger, check_skipped
from topofuse.common.weights import VGGT, Weights
from topofuse.data import answers, points
from topofuse.data.other_scenes import OtherScenes, clip_names
from topofuse.data.scenes import (
    SPLITS,
    Clip,
    Question,
    by_clip,
    data_digests,
    is_rendered,
    read_file,
    read_questions,
    spoken,
)
from topofuse.geometry import open_encoder
from topofuse.kernels.dirichlet import MIN_OBJECTS
from topofuse.media.images import open_images, to_rgb
from topofuse.model import checkpoint, decoding, find_model
from topofuse.model.inputs import about_clip, ask_again, other_views
from topofuse.model.spec import ModelSpec, Preprocessing
from topofuse.model.vlm import Vlm
from topofuse.reports import probe_pages, probe_plots, probe_stats, stats
from topofuse.topology import activations, controls, patch_maps, pooling, steering
from topofuse.topology.basis import fit_basis, remove_basis
from topofuse.topology.controls import Controls
from topofuse.topology.maps import MAP_METRICS, map_metrics, recovered_map
from topofuse.topology.pooling import PooledObjects, Pooling
from topofuse.topology.probes import GroundTruth, ground_truth, probe_metric_names, probe_metrics

Scores = dict[str, Tensor]  # for each metric, a tally for each clip: (C, 2)
Bases = dict[str, Tensor | None]  # for each view of the vectors, the basis (D, k) that is removed
Control = Callable[[Clip], list[Image.Image] | None]  # for a clip, what the geometry encoder sees in its place


def control_of(spec: ModelSpec, clips: list[Clip], frames: int | None, seed: int) -> Control:
    if spec.geometry_control != "other":
        return lambda clip: None
    return partial(other_views, OtherScenes(clips, clip_names, seed).checked(), spec.backbone, frames=frames)


def load_model(args: argparse.Namespace, spec: ModelSpec, device: torch.device) -> Vlm:
    return checkpoint.load(spec, device, args.dtype, TensorCache(args.cache_dir, args.cache_size))


# --- layers, step 1: each object's vector at every layer ---


def plan_extraction(args: argparse.Namespace) -> tuple[ModelSpec, Json]:
    """The model, and the record of how its vectors are made."""
    spec = find_model(args)
    args.pool = args.pool or "mask"
    if args.threshold is None:
        args.threshold = 0.3
    extraction = {
        "pool": args.pool,
        "threshold": args.threshold,
        "frames": args.frames,
        "resize": spec.backbone.resize.rule,
        "clips_as": spec.backbone.clips_as,
        "depth": spec.backbone.depth,
        "model": spec.name,
        "origin": spec.origin,
        "tuned": spec.tuned_from is not None,
    }
    return spec, extraction


def check_reusable(args: argparse.Namespace, older: Json, data: dict[str, str]) -> None:
    """With --activations, the stored vectors must be those that these flags would make."""
    if outputs.changed_inputs(older["inputs"], data):
        raise UserError(f"--activations {args.activations} was made from other --data")
    for name in probe_stats.POOLING_SETTINGS:
        asked = getattr(args, name)
        stored = older["extraction"][name]
        if asked not in (None, stored):
            raise UserError(f"--activations holds vectors made with {name} {stored}, not {asked}")


def check_resumable(args: argparse.Namespace, manifest: Json, clips: list[Clip]) -> None:
    """Vectors that an earlier release made are not joined by any that it would have made otherwise."""
    missing = [clip for clip in clips if not activations.path(args.out, clip).exists()]
    if len(missing) in (0, len(clips)) or not began_before("0.5", manifest):
        return
    if args.geometry_control == "other":
        raise read_otherwise(args.out, manifest, "the control now chooses other scenes")
    if args.pool != "tokens" and any(clip.has_structure for clip in missing):
        raise read_otherwise(args.out, manifest, "walls, floors and ceilings are no longer objects")


def extract(
    args: argparse.Namespace, spec: ModelSpec, clips: list[Clip], control: Control, device: torch.device
) -> None:
    """Store every clip's object vectors, in one forward pass each."""
    todo = [clip for clip in ranks.my_share(clips) if activations.lacking(args.out, clip)]
    if not todo:
        return
    model = load_model(args, spec, device)
    backbone = spec.backbone
    settings = cli.fill(Pooling, args)
    for clip in tqdm(todo, "pooling", unit="clip", disable=ranks.RANK > 0):
        try:
            # It has no question: that would come after the tokens that are pooled, and attention is causal.
            sample = pooling.scene_sample(backbone, clip, settings)
            sample.geometry_frames = control(clip)
        except UserError as error:
            activations.skip(args.out, clip, backbone.depth, backbone.width, explain(error))
            continue
        vectors = pooling.object_vectors(model, sample, range(backbone.depth))  # (L, n, D)
        activations.write(args.out, clip, vectors, pooling.pooled_objects(backbone, clip, settings))


# --- layers, step 2: what the vectors encode ---


@dataclass
class Probed:
    """The clips whose vectors are stored, with all that is known about their objects."""

    folder: Path
    clips: list[Clip]
    objects: list[PooledObjects]
    truth: GroundTruth
    controls: Controls
    fold: Tensor  # (C,); validation clips are in fold -1
    scene_splits: dict[str, str]  # by scene id
    scene_places: dict[str, str]
    with_structure: bool  # whether stored walls, floors and ceilings count, as they did before release 0.5

    @property
    def training(self) -> Tensor:
        """The valid objects of the training clips: bool (C, n)."""
        return self.truth.valid & (self.fold >= 0)[:, None]

    @property
    def has_basis(self) -> bool:
        """Within one place, what an object is cannot be told from where it is. So a basis needs two places."""
        places = {clip.place for clip, used in zip(self.clips, self.training.any(1).tolist(), strict=True) if used}
        return len(places) > 1 and bool(self.truth.labels)

    def vectors(self, layer: int) -> Tensor:
        """(C, n, D). One layer is read at a time, to keep memory flat."""
        return activations.read_layer(self.folder, self.clips, layer).to(self.fold.device)

    def basis(self, vectors: Tensor, fit: Tensor, method: str, rank: int | None) -> Tensor:
        """The identity basis (D, k) of the objects in `fit`. Where there can be none, k is 0."""
        labels = self.truth.identity(fit) if self.has_basis else []
        return fit_basis(vectors[fit], labels, self.truth.position[fit], method, rank)

    def by_scene(self, tally: Tensor) -> np.ndarray:
        """(C, 2) -> (scenes, 2), as scores are stored."""
        return stats.by_place(tally.cpu().numpy(), [clip.scene_id for clip in self.clips])

    def by_place(self, tally: np.ndarray) -> np.ndarray:
        """(..., scenes, 2) -> (..., places, 2), as scores are resampled."""
        return stats.by_place(tally, list(self.scene_places.values()))

    @property
    def splits(self) -> dict[str, np.ndarray]:
        """The places of each split: bool (places,)."""
        split_of = {self.scene_places[scene]: split for scene, split in self.scene_splits.items()}
        is_val = np.array([split == "val" for split in split_of.values()])
        return {"train": ~is_val, "val": is_val, "all": np.ones_like(is_val)}


def deal_folds(clips: list[Clip], seed: int) -> Tensor:
    """A fold for each clip. The clips of one place share theirs."""
    places = list(dict.fromkeys(clip.place for clip in clips if clip.split == "train"))
    folds = np.random.default_rng(seed).permutation(len(places)) % FOLDS
    fold_of = dict(zip(places, folds.tolist(), strict=True))
    return torch.tensor([fold_of.get(clip.place, -1) for clip in clips])


def read_probed(
    args: argparse.Namespace, clips: list[Clip], frames: int | None, with_structure: bool, device: torch.device
) -> Probed:
    folder = args.activations or args.out
    objects = [activations.read_objects(folder, clip, with_structure) for clip in clips]
    return Probed(
        folder=folder,
        clips=clips,
        objects=objects,
        truth=ground_truth(clips, objects, device),
        controls=controls.gather(clips, objects, frames, device),
        fold=deal_folds(clips, args.seed).to(device),
        scene_splits={clip.scene_id: clip.split for clip in clips},
        scene_places={clip.scene_id: clip.place for clip in clips},
        with_structure=with_structure,
    )


def score_fold(
    vectors: Tensor,
    basis: Tensor | None,
    truth: GroundTruth,
    cues: Controls | None,
    fit: Tensor,
    held: Tensor,
    tau: float | None,
) -> Scores:
    """The metrics of the `held` clips, bool (C,), with probes that are fitted on the objects in `fit`, bool (C, n)."""
    # The shape of each scene's map needs no fitting.
    in_scene = (vectors[held], truth.coords[held], truth.valid[held])
    unfitted = map_metrics(*in_scene, basis, tau)
    if cues:
        unfitted |= controls.map_controls(*in_scene, controls.of_clips(cues, held), basis, tau)
    scores = {}
    for name, tally in unfitted.items():
        scores[name] = tally.new_zeros(len(vectors), 2).index_put((held,), tally)

    # The probes do.
    if fit.sum() >= MIN_OBJECTS:
        z = remove_basis(vectors, basis)
        test = truth.valid & held[:, None]
        scores |= probe_metrics(z, truth, fit, test)
        if cues:
            scores |= controls.depth_probe(z, truth, cues, fit, test)
    return scores


def score_layer(
    vectors: Tensor,
    truth: GroundTruth,
    fold: Tensor,
    bases: Callable[[Tensor], Bases],
    cues: Controls | None = None,
    tau: float | None = None,
) -> dict[str, Scores]:
    """The metrics of vectors (C, n, D), under each basis that `bases` fits on the objects it is given.

    No clip is scored with a basis or probe that has seen its place: those come from the training clips of the other
    folds. On its own scenes a basis also removes position, mistaking it for identity.
    """
    totals: dict[str, Scores] = defaultdict(dict)
    for index in fold.unique():
        held = fold == index
        if not truth.valid[held].any():
            continue
        fit = truth.valid & (~held & (fold >= 0))[:, None]  # (C, n)
        unchanged: Scores = {}  # the same for every view that removes nothing
        for view, basis in bases(fit).items():
            if basis is not None and basis.numel():
                scores = score_fold(vectors, basis, truth, cues, fit, held, tau)
            else:
                scores = unchanged = unchanged or score_fold(vectors, None, truth, cues, fit, held, tau)
            for name, tally in scores.items():
                totals[view][name] = totals[view].get(name, 0) + tally
    return totals


def other_basis(args: argparse.Namespace, probed: Probed, other: Json, same_data: bool, layer: int) -> Callable:
    """For --probe: a function from the objects to fit on to that probe's basis at this layer."""
    device = probed.fold.device
    if not same_data:
        stored = activations.read_bases(args.probe)[layer].to(device)
        return lambda fit: stored

    # Its stored basis has seen these very scenes, so it is fitted again from its vectors, fold by fold.
    folder = activations.stored_in(args.probe, other)
    objects = [activations.read_objects(folder, clip, probed.with_structure) for clip in probed.clips]
    theirs = replace(probed, folder=folder, objects=objects, truth=ground_truth(probed.clips, objects, device))
    vectors = theirs.vectors(layer)

    def refit(fit: Tensor) -> Tensor:
        their_fit = theirs.truth.valid & fit.any(1, keepdim=True)
        return theirs.basis(vectors, their_fit, other["flags"]["basis"], other["flags"]["basis_rank"])

    return refit


def score_all_layers(
    args: argparse.Namespace, probed: Probed, depth: int, other: Json, same_data: bool
) -> tuple[dict[str, dict[str, np.ndarray]], list[Tensor]]:
    """For each view and metric, a tally (L, scenes, 2). And each layer's basis, fitted on all training scenes."""
    views = ["raw", "spatial", "other"] if other else ["raw", "spatial"]
    names = [*MAP_METRICS, *probed.controls.metrics, *probe_metric_names(probed.truth)]
    tallies = {}
    for view in views:
        tallies[view] = {name: np.zeros((depth, len(probed.scene_splits), 2)) for name in names}

    def each_view(vectors: Tensor, fit_other: Callable | None, fit: Tensor) -> Bases:
        bases: Bases = {"raw": None, "spatial": probed.basis(vectors, fit, args.basis, args.basis_rank)}
        if fit_other:
            bases["other"] = fit_other(fit)
        return bases

    final_bases = []
    for layer in tqdm(range(depth), "scoring", unit="layer"):
        vectors = probed.vectors(layer)
        final_bases.append(probed.basis(vectors, probed.training, args.basis, args.basis_rank).cpu())
        fit_other = other_basis(args, probed, other, same_data, layer) if other else None
        scored = score_layer(
            vectors, probed.truth, probed.fold, partial(each_view, vectors, fit_other), probed.controls, args.tau
        )
        for view, scores in scored.items():
            for name, tally in scores.items():
                tallies[view][name][layer] = probed.by_scene(tally)
    return tallies, final_bases


def propose_band(ratios: np.ndarray) -> tuple[list[int], list[int]] | tuple[None, None]:
    """The LoRA band and the loss layers, both centred where the loss layers' mean ratio is lowest (Section 5.3).

    Where no layer has a ratio there is nothing to propose.
    """
    if np.isnan(ratios).all():
        return None, None
    ratios = np.nan_to_num(ratios, nan=1.0)
    lora = min(LORA_BAND, len(ratios))
    loss = min(LOSS_BAND, len(ratios))
    margin = (lora - loss) // 2
    means = [ratios[first + margin : first + margin + loss].mean() for first in range(len(ratios) - lora + 1)]
    start = int(np.argmin(means))
    return list(range(start, start + lora)), list(range(start + margin, start + margin + loss))


def middle_band(depth: int) -> tuple[list[int], list[int]] | tuple[None, None]:
    """The band that is centred on the middle of the decoder."""
    return propose_band(np.abs(np.arange(depth) - (depth - 1) / 2))


def choose_band(args: argparse.Namespace, tallies: Json, splits: dict[str, np.ndarray]) -> Json:
    """From each metric's tally (L, places, 2). Without a 3D map the lowest ratio says nothing about where to train."""
    # The band is chosen on training places, unless only the validation places have a ratio.
    ratio = tallies["ratio"]
    deciding = splits["train"] if ratio[:, splits["train"], 1].any() else splits["all"]
    lora_layers, loss_layers = propose_band(stats.quotients(ratio, deciding.astype(float)))

    # The map must show both where it was chosen and on the places that the page is about.
    def shows_on(places: np.ndarray) -> bool:
        summary = {name: stats.estimate(tally[loss_layers][:, places]) for name, tally in tallies.items()}
        return probe_stats.has_3d_map(summary)

    middle = loss_layers is not None and not (shows_on(deciding) and shows_on(splits[args.split]))
    if middle:
        lora_layers, loss_layers = middle_band(len(ratio))
    return {"lora_layers": lora_layers, "loss_layers": loss_layers, "proposes_middle": middle}


def sweep_ranks(args: argparse.Namespace, probed: Probed, layer: int, chosen: np.ndarray) -> Json | None:
    """Appendix E.1: the scores of the `chosen` places at one layer, with fewer and more directions removed."""
    vectors = probed.vectors(layer)
    most = probed.basis(vectors, probed.training, args.basis, None).shape[1]
    tried = sorted({min(rank, most) for rank in args.rank_sweep} - {0})
    if not tried:
        return None

    def each_rank(fit: Tensor) -> Bases:
        whole = probed.basis(vectors, fit, args.basis, None)
        return {str(rank): whole[:, :rank] for rank in tried}

    scored = score_layer(vectors, probed.truth, probed.fold, each_rank, tau=args.tau)
    nothing = torch.zeros(len(probed.clips), 2)
    metrics = {}
    for name in [*MAP_METRICS, *probe_metric_names(probed.truth)]:
        by_rank = [probed.by_place(probed.by_scene(scored[str(rank)].get(name, nothing))) for rank in tried]
        metrics[name] = [stats.within(stats.estimate(tally[chosen]), *probe_stats.range_of(name)) for tally in by_rank]
    return {"layer": layer, "ranks": tried, "metrics": metrics}


# --- layers, step 3: the report ---


def build_report(
    args: argparse.Namespace, probed: Probed, by_scene: Json, bases: list[Tensor], band: Json | None
) -> Json:
    splits = probed.splits
    tallies = {}
    for view, metrics in by_scene.items():
        tallies[view] = {name: probed.by_place(tally) for name, tally in metrics.items()}
    scenes = Counter(probed.scene_splits.values())

    band = band or choose_band(args, tallies["spatial"], splits)
    loss_layers = band["loss_layers"]
    summarised = loss_layers or list(range(len(bases)))
    centre = summarised[len(summarised) // 2]

    return {
        "split": args.split,
        "scenes": {"train": scenes["train"], "val": scenes["val"], "all": scenes.total()},
        "places": {split: int(members.sum()) for split, members in splits.items()},
        "rendered": probed.truth.rendered,
        "valid_share": probe_stats.valid_fraction(probed.objects, probed.controls, probed.truth),
        "chance": {f"{label}_knn": probed.truth.majority_fraction(label) for label in probed.truth.labels},
        "basis_rank": bases[centre].shape[1],
        **band,
        "summary": probe_stats.for_each(tallies, splits, lambda tally: stats.estimate(tally[summarised])),
        "metrics": probe_stats.for_each(tallies, splits, lambda tally: [stats.estimate(layer) for layer in tally]),
        "rank_sweep": sweep_ranks(args, probed, centre, splits[args.split]) if loss_layers else None,
        "scene_splits": probed.scene_splits,
        "scene_places": probed.scene_places,
    }


def save_tensors(out: Path, tallies: Json, bases: list[Tensor]) -> None:
    with files.atomic(out / "basis.safetensors") as scratch:
        save_file({f"layer_{layer}": basis for layer, basis in enumerate(bases)}, scratch)
    with files.atomic(out / "scores.safetensors") as scratch:
        save_arrays({f"{view}/{name}": tally for view in tallies for name, tally in tallies[view].items()}, scratch)


def draw_scenes(args: argparse.Namespace, probed: Probed, bases: list[Tensor], report: Json) -> dict[str, Path]:
    """The recovered maps of the scenes in --show, or else of the two validation scenes with the most objects."""
    counts = probed.truth.valid.sum(1).tolist()
    order = sorted(range(len(counts)), key=lambda index: (probed.clips[index].split != "val", -counts[index]))
    figures: dict[str, Path] = {}
    for index in order:
        clip = probed.clips[index]
        wanted = len(figures) < 2 if args.show is None else clip.scene_id in args.show
        if not wanted or clip.scene_id in figures or counts[index] < MIN_OBJECTS:
            continue
        objects = probed.objects[index]
        true = objects.coords(clip)[objects.valid.numpy(), :2]  # (n, 2), seen from above
        maps = []
        for layer, basis in enumerate(bases):
            vectors = activations.read_layer(probed.folder, [clip], layer)[0, objects.valid]
            maps.append(recovered_map(remove_basis(vectors, basis), true))

        names = None if objects.token_grid is not None else [clip.names[i] for i in objects.index[objects.valid]]
        frames = clip.frames(report["extraction"]["frames"])
        featured = report["loss_layers"][len(report["loss_layers"]) // 2] if report["loss_layers"] else 0
        path = args.out / f"scene-{list(probed.scene_splits).index(clip.scene_id)}.png"
        figures[clip.scene_id] = probe_plots.scene_maps(frames, names, true, maps, featured, path)
    return figures


def layers(args: argparse.Namespace, device: torch.device) -> None:
    # Read the data, and fill in what depends on it.
    questions = read_questions(args.data, "all")
    clips = list(by_clip(questions))
    data = data_digests(questions)
    if unknown := set(args.show or []) - {clip.scene_id for clip in clips}:
        raise UserError(f"--show: {args.data} has no scene {min(unknown)}")
    if args.pool != "tokens" and not args.activations and not any(clip.objects for clip in clips):
        warn(f"--data {args.data} lists no objects, so there will be nothing to measure; use --pool tokens")

    # The vectors come from the model, or from an earlier probe.
    other = activations.read_report(args.probe) if args.probe else {}
    their_bases = activations.read_bases(args.probe) if args.probe else []
    inputs = data | {"probe": files.digest(*(basis.numpy().tobytes() for basis in their_bases))}
    spec = None
    if args.activations:
        older = activations.read_report(args.activations)
        check_reusable(args, older, data)
        args.activations = activations.stored_in(args.activations, older)
        extraction = older["extraction"]
        args.pool = extraction["pool"]
        args.geometry_control = older["flags"]["geometry_control"]
        inputs |= {"model": older["inputs"]["model"], "activations": files.digest(extraction)}
    else:
        spec, extraction = plan_extraction(args)
        pooling.check_depth(clips, cli.fill(Pooling, args))
        if spec.backbone.needs_depth:
            points.check_any((clip.folder for clip in clips), f"--data {args.data}")
        inputs["model"] = spec.digest()
        control = control_of(spec, clips, args.frames, args.seed)
    if other and any(other["extraction"][key] != extraction[key] for key in ("origin", "pool")):
        raise UserError(f"--probe {args.probe} was made for another model or pooling")
    args.dtype = pick_dtype(args.dtype, device)
    manifest = outputs.claim_together(args.out, "probe.json", cli.record(args, free=["show"]), inputs)
    if spec:
        check_resumable(args, manifest, clips)
        ranks.barrier()
        extract(args, spec, clips, control, device)
    ranks.barrier()
    if ranks.RANK > 0:
        return

    # Score every layer.
    skipped = {clip.id: reason for clip in clips if (reason := activations.lacking(args.activations or args.out, clip))}
    check_skipped(skipped, len(clips), "clips", args.max_skipped)
    probed = read_probed(args, clips, extraction["frames"], began_before("0.5", manifest), device)
    same_data = bool(other) and other["inputs"]["data"] == data["data"]
    tallies, bases = score_all_layers(args, probed, extraction["depth"], other, same_data)

    # Runs have trained on the basis and the layers of a finished probe, so its command given again keeps them.
    earlier = activations.read_report(args.out) if (args.out / "report.json").exists() else None
    band = None
    if earlier and earlier["skipped"].keys() == skipped.keys() and (args.out / "basis.safetensors").exists():
        bases = [basis.clone() for basis in activations.read_bases(args.out)]
        band = {name: earlier.get(name) for name in ("lora_layers", "loss_layers", "proposes_middle")}

    # Write down what was found.
    report = manifest | {"extraction": extraction} | build_report(args, probed, tallies, bases, band)
    report["skipped"] = skipped
    report["warnings"] = probe_pages.layers_warnings(report)
    save_tensors(args.out, tallies, bases)
    files.write_json(args.out / "report.json", report)
    probe_pages.layers_page(args.out, report, draw_scenes(args, probed, bases, report))


# --- steer: Appendix C ---


def settle_steering(args: argparse.Namespace, report: Json, clips: list[Clip]) -> None:
    """Fill in the axis and the layer, and refuse what cannot be steered."""
    if report["extraction"]["pool"] == "tokens":
        raise UserError(f"--probe {args.probe} was made with --pool tokens, and steering asks about objects by name")
    if len(clips) < args.scenes + 3:
        problem = f"trajectory {args.trajectory} has {len(clips)} clips"
        raise UserError(f"{problem}; --scenes {args.scenes} leaves too few to fit on")
    rendered = is_rendered(clips)
    args.axis = args.axis or ("x" if rendered else "right")
    if args.axis in steering.WORLD_AXES and not rendered:
        raise UserError(f"--axis {args.axis}: scans share no world axes; use right or ahead")
    args.alphas = sorted(set(args.alphas))
    if args.layer is None:
        metric = f"world_r2_t{args.trajectory}" if args.axis in steering.WORLD_AXES else "position_r2"
        scores = [result["value"] or -np.inf for result in report["metrics"]["train"]["raw"][metric]]
        args.layer = int(np.argmax(scores[:-1] or scores))  # a push at the last layer leaves no later one to watch


def is_steered_otherwise(trial: steering.Trial, clips: list[Clip], held_out: range) -> bool:
    """Whether a release before 0.5 gave this trial other objects, other words or a probe that had seen its place."""
    names = [trial.clip.names[trial.pushed], trial.clip.names[trial.other]]
    reworded = any(spoken(name) != name for name in names)
    held_places = {clips[number].place for number in held_out}
    was_fitted_on = any(clip.split == "train" and clip.place in held_places for clip in clips[: held_out.start])
    return trial.clip.has_structure or reworded or was_fitted_on


def steer(args: argparse.Namespace, device: torch.device) -> None:
    # The probe must be of this model and data.
    questions = read_questions(args.data, "all")
    report = activations.read_report(args.probe)
    extraction = report["extraction"]
    args.geometry_control = args.geometry_control or report["flags"]["geometry_control"]
    spec = find_model(args, default=Preprocessing(extraction["resize"], extraction["clips_as"]))
    inputs = {"model": spec.digest(), **data_digests(questions)}
    same_view = (
        args.frames in (None, extraction["frames"]) and args.geometry_control == report["flags"]["geometry_control"]
    )
    if outputs.changed_inputs(report["inputs"], inputs) or not same_view:
        raise UserError(f"--probe {args.probe} was made for another model, preprocessing, control or --data")
    clips = [clip for clip in by_clip(questions) if clip.trajectory == args.trajectory]
    settle_steering(args, report, clips)
    spec.backbone.check_layers("--layer", [args.layer])
    inputs["probe"] = files.digest(extraction)
    args.dtype = pick_dtype(args.dtype, device)
    manifest = outputs.claim_together(args.out, "steer.json", cli.record(args), inputs)

    # Fit a position probe at the pushed layer and at each later one. The last scenes are held out.
    folder = activations.stored_in(args.probe, report)
    is_older = began_before("0.5", manifest)
    objects = [activations.read_objects(folder, clip, with_structure=is_older) for clip in clips]
    held_out = range(len(clips) - args.scenes, len(clips))
    watched = list(range(args.layer, extraction["depth"]))
    vectors = (activations.read_layer(folder, clips, layer).to(device) for layer in watched)
    readout = steering.fit_readout(clips, objects, vectors, held_out, args.axis)
    along = None  # the probe's own direction
    if args.direction == "displacement":
        entering = activations.read_layer(folder, clips, max(args.layer - 1, 0))
        along = steering.displacement(clips, objects, entering, held_out, args.axis)
    trials = steering.choose_trials(clips, objects, held_out, args.objects)
    if not trials:
        raise UserError(f"no held-out scene has two valid objects with names of their own in {args.probe}")

    # Push each chosen object along the axis, and along a control that the probe cannot read.
    ledger = Ledger(args.out / "trials.jsonl", [trial.id for trial in trials])
    if is_older and any(is_steered_otherwise(each, clips, held_out) for each in trials if each.id not in ledger.done):
        raise read_otherwise(args.out, manifest, "its remaining trials would now be made otherwise")
    todo = [trial for trial in ranks.my_share(trials) if trial.id not in ledger.done]
    model = load_model(args, spec, device)
    settings = Pooling(extraction["pool"], extraction["threshold"], extraction["frames"])
    control = control_of(spec, list(by_clip(questions)), extraction["frames"], report["flags"]["seed"])
    for trial in tqdm(todo, "steering", unit="object", disable=ranks.RANK > 0):
        rng = np.random.default_rng([args.seed, trial.clip_number, trial.row])
        pushes = readout.pushes(args.alphas, rng, along)  # (1 + 2A, D): none, each alpha, and each for the control
        question = steering.steering_question(trial.clip, args.axis, trial.pushed, trial.other)
        sample = pooling.scene_sample(model.backbone, trial.clip, settings, question)
        sample.geometry_frames = control(trial.clip)
        pooled = pooling.pooled_objects(model.backbone, trial.clip, settings).index.tolist()
        moved, margin = steering.pushed_pass(model, sample, pooled.index(trial.pushed), pushes.float(), watched)

        shift = (moved[:, 1:] - moved[:, :1]).double() @ readout.weights  # (layers, 2A, 3)
        row = {"id": trial.id, "scene_id": trial.clip.scene_id, "question": question}
        ledger.append(
            row
            | {
                "size": float(pushes.norm(dim=1).max() / moved[0, 0].norm()),
                "readout": shift.unflatten(1, (2, -1)).permute(1, 2, 0, 3).tolist(),  # (2, A, layers, 3)
                "margin": (margin[1:] - margin[0]).view(2, -1).tolist(),  # (2, A)
                "unpushed_margin": float(margin[0]),
            }
        )
    rows = list(ledger.collect().values())
    if ranks.RANK > 0:
        return

    results = manifest | {"layer": args.layer, "layers": watched, "axis": args.axis, "alphas": args.alphas}
    results["model"] = spec.name
    results["direction"] = args.direction
    results["probe_r2"] = stats.finite(readout.held_out_r2)
    place_of = {clip.scene_id: clip.place for clip in clips}
    results |= probe_stats.steering_effects(
        rows, [place_of[row["scene_id"]] for row in rows], args.alphas, readout.axis
    )
    files.write_json(args.out / "results.json", results)
    probe_pages.steer_page(args.out, results)


# --- counterfactual: Appendix B ---


def flips(variants: dict[str, Json]) -> dict[str, bool]:
    """What happened to one question in its four variants.

    A flip is a change of option (yes or no; first or second), so that it can be counted across changed names.
    """
    original = variants["original"]
    return {
        "color_flip": variants["color_swap"]["choice"] != original["choice"],
        "missing_object": variants["color_swap"]["answer"] == "none",
        "color_flip_remapped": variants["color_swap_remapped"]["choice"] != original["choice"],
        "position_flip": variants["position_swap"]["choice"] != original["choice"],
        "position_true_flip": variants["position_swap"]["truth"] != original["truth"],
        "accuracy": original["choice"] == original["truth"],
        "first_option": original["choice"] == 0,
        "unparsed": original["choice"] is None,
    }


def read_counterfactuals(data: Path) -> list[tuple[Question, Json]]:
    """Each question with its row, which says what it is a variant of."""
    path = data / "counterfactuals.jsonl"
    if not path.is_file():
        raise UserError(f"--data {data} has no swapped scenes; they come from render_scenes.py --counterfactuals 50")
    questions: dict[str, Question] = {}
    rows = read_file(path, "val", questions)
    for original, count in Counter(row.get("original_id") for row in rows).items():
        if count != 4:
            raise UserError(f"{path} must have four variants of the question {original}")
    return list(zip(questions.values(), rows, strict=True))


def answer_variants(args: argparse.Namespace, model: Vlm, questions: list[Question], ledger: Ledger) -> dict[str, str]:
    """Returns the scenes that could not be read. Each goes with all its variants, since a flip needs them all."""
    room = synspat.reply_tokens([], model.backbone.tokenizer, writes_map=model.spec.writes_map)
    control = control_of(model.spec, list(by_clip(questions)), args.frames, args.seed)
    skipped = {}
    for clip, asked in tqdm(ranks.my_share(list(by_clip(questions).items())), "answering", disable=ranks.RANK > 0):
        if all(question.id in ledger.done for question in asked):
            continue
        try:
            shown = about_clip(model.backbone, clip.frames(args.frames), "")
            shown.geometry_frames = control(clip)
            prompts = [ask_again(model.backbone, shown, question.text) for question in asked]
        except UserError as error:
            skipped[clip.scene_id] = explain(error)
            continue
        for question, reply in zip(asked, decoding.generate_shared(model, prompts, room), strict=True):
            ledger.append({"id": question.id, "reply": reply, "choice": answers.choice(question, reply)})
    return ranks.merged(skipped)


def counterfactual(args: argparse.Namespace, device: torch.device) -> None:
    variants = read_counterfactuals(args.data)
    questions = [question for question, _ in variants]
    spec = find_model(args)
    inputs = {"model": spec.digest(), **data_digests(questions)}
    args.dtype = pick_dtype(args.dtype, device)
    manifest = outputs.claim_together(args.out, "counterfactual.json", cli.record(args), inputs)

    ledger = Ledger(args.out / "replies.jsonl", [question.id for question in questions])
    skipped = answer_variants(args, load_model(args, spec, device), questions, ledger)
    replies = ledger.collect()
    check_skipped(skipped, len({question.clip.scene_id for question in questions}), "scenes", args.max_skipped)
    if ranks.RANK > 0:
        return

    # Bring each question's variants together, and count the flips by kind of question.
    by_question: dict[str, dict[str, Json]] = defaultdict(dict)
    for question, row in variants:
        if question.clip.scene_id not in skipped:
            truth = answers.choice(question, question.answer)
            by_question[row["original_id"]][row["variant"]] = row | replies[question.id] | {"truth": truth}
    scenes = [group["original"]["scene_id"] for group in by_question.values()]
    place_of = {question.clip.scene_id: question.clip.place for question in questions}
    places = [place_of[scene] for scene in scenes]
    kinds = [group["original"]["kind"] for group in by_question.values()]
    training_scenes = {question.clip.scene_id for question in read_questions(args.data, "train")}

    results = manifest | {
        "model": spec.name,
        "questions": len(by_question),
        "scenes": len(set(scenes)),
        "rates": probe_stats.rates_by_kind([flips(group) for group in by_question.values()], places, kinds),
        "training_scenes": len(training_scenes & set(scenes)),
        "tuned": spec.tuned_from is not None,
        "skipped": skipped,
    }
    files.write_json(args.out / "results.json", results)
    probe_pages.counterfactual_page(args.out, results)


# --- compare ---


def scene_places(reports: dict[Path, Json]) -> dict[str, str] | None:
    """Each scene's place, for probes of one --data. Where no report lists them, that folder does, if it is there."""
    for report in reports.values():
        if "scene_places" in report:
            return report["scene_places"]
    for folder, report in reports.items():
        if report.get("rendered", True):
            return {scene: scene for scene in report["scene_splits"]}
        data = folder / files.read_stored(folder / "probe.json")["flags"]["data"]
        if not all((data / f"{split}.jsonl").is_file() for split in SPLITS):
            continue
        questions: dict[str, Question] = {}
        for split in SPLITS:
            read_file(data / f"{split}.jsonl", split, questions, need_frames=False)
        places = {clip.scene_id: clip.place for clip in by_clip(questions.values())}
        if places.keys() >= report["scene_splits"].keys():
            return places
    return None


def compare(args: argparse.Namespace) -> None:
    # The probes must be of the same data.
    arms = cli.arms(args.arms)
    reports = {folder: activations.read_report(folder) for seeds in arms.values() for folder in seeds}
    first_folder, first = next(iter(reports.items()))
    depth = first["extraction"]["depth"]
    data = {key: digest for key, digest in first["inputs"].items() if key.partition(".")[0] == "data"}
    for folder, report in reports.items():
        if outputs.changed_inputs(report["inputs"], data) or report["extraction"]["depth"] != depth:
            raise UserError(f"{folder} differs from the first probe in its --data or its number of layers")
        if args.view not in report["summary"]["all"]:
            raise UserError(f"--view other: {folder} was made without --probe")
    warnings = probe_stats.setting_differences(arms, reports)

    chosen = args.layers or first["loss_layers"]
    if not chosen:
        raise UserError(f"{first_folder} measured no ratio, and so proposes no layers; give --layers")
    if max(chosen) >= depth:
        raise UserError(f"--layers names layer {max(chosen)}, and the probes have {depth}")
    content = files.digest(list(arms), *(folder / "scores.safetensors" for folder in reports))
    if args.out is None:
        name = files.digest(content, args.split, args.view, chosen)[:8]
        args.out = first_folder.resolve().parent / f"compare-{name}"
    manifest = outputs.claim(args.out, "compare.json", cli.record(args), {"arms": content})

    # Every arm is resampled on the same places, so the differences are paired.
    in_split = np.array([args.split in ("all", split) for split in first["scene_splits"].values()])
    if not in_split.any():
        raise UserError(f"--split {args.split}: the probes have no such scene; use --split all")
    place_of = scene_places(reports)
    if place_of is None:
        # They may all show one place, and one place gives no interval.
        warnings.append(
            "there are no intervals, since the probes do not record their places and their --data has moved; "
            f"run `probe.py layers --out {first_folder}` again with --data"
        )
    places = np.array([place_of[scene] if place_of else "" for scene in first["scene_splits"]])[in_split]
    models = {}
    for arm, seeds in arms.items():
        models[arm] = sorted({reports[folder]["extraction"]["model"] for folder in seeds})
    metrics = probe_stats.shared_metrics(list(reports.values()))
    results = manifest | {
        "split": args.split,
        "view": args.view,
        "layers": chosen,
        "scenes": int(in_split.sum()),
        "places": len(set(places)) if place_of else None,
        "models": models,
        "chance": first["chance"],
        "warnings": warnings,
        "arms": probe_stats.compare_arms(arms, args.view, metrics, chosen, in_split, places),
    }
    files.write_json(args.out / "results.json", results)
    probe_pages.compare_page(args.out, results)


# --- roi ---


def roi(args: argparse.Namespace, device: torch.device) -> None:
    # The box goes through the same resize as the image, as a mask.
    (image,) = open_images([args.image], to_rgb)
    x1, y1, x2, y2 = args.box
    if not (x1 < x2 <= image.width and y1 < y2 <= image.height):
        raise UserError(f"--box needs X1 < X2 <= {image.width} and Y1 < Y2 <= {image.height}, the size of {args.image}")
    mask = Image.new("L", image.size)
    mask.paste(1, (x1, y1, x2, y2))
    spec = checkpoint.find(args.model, Preprocessing(args.resize), code=args.code)
    backbone = spec.backbone
    (view,) = backbone.view([image], video=False)
    (region,) = backbone.view([mask], video=False, masks=True)
    if not region.getbbox():
        raise UserError(f"--resize {backbone.resize.rule} leaves nothing of --box; move it, or use --resize native")

    encoder = spec.geometry
    if args.geometry or not encoder:
        encoder = open_encoder(Weights.find(args.geometry or VGGT), args.code)
    inputs = {"model": spec.digest(), "geometry": encoder.weights.digest, "image": files.digest(args.image)}
    args.dtype = pick_dtype(checkpoint.settle_dtype(spec, args.dtype), device)
    outputs.claim(args.out, "roi.json", cli.record(args), inputs)

    # Each encoder's patches at three depths, and their cosines with the mean patch in the box.
    model = checkpoint.load(replace(spec, fusion=None), device, args.dtype)
    patches = {"geometry": patch_maps.of_encoder(model, encoder, view), "vision": patch_maps.of_tower(model, view)}
    maps: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for name, by_layer in patches.items():
        for layer, features in by_layer.items():
            maps[name][layer] = patch_maps.similarity(features, region, backbone.seen)

    with files.atomic(args.out / "similarity.safetensors") as scratch:
        save_file({f"{name}_{layer}": values for name in maps for layer, values in maps[name].items()}, scratch)
    probe_plots.similarity_maps(view, np.asarray(region), maps, args.out / "roi.png")
    print(f"Similarity maps: {args.out / 'roi.png'}")


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    if args.command == "compare":
        compare(args)
        return
    with ranks.joined(args.device) as device:
        if args.command == "layers":
            layers(args, device)
        elif args.command == "steer":
            steer(args, device)
        elif args.command == "counterfactual":
            counterfactual(args, device)
        elif ranks.RANK == 0:
            roi(args, device)


if __name__ == "__main__":
    cli.run(main)
