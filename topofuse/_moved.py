"""The modules of release 0.1, for scripts that were copied from it. Nothing else uses this file.

`NOW_IN` says where each module's names are now. Where a function or class has changed its form, an adapter below gives
it the old one. Adapters take the scripts' `args`, as the old functions did, and import what they need only when used.
"""

import importlib
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

NOW_IN = {
    "activations": ["runs.activations"],
    "backbones": ["backbones.base", "backbones.qwen"],
    "benchmarks": [
        "benchmarks.base",
        "benchmarks.scoring",
        "benchmarks.prompts",
        "benchmarks.rows",
        "media.references",
    ],
    "cli": ["common.errors", "common.workers"],
    "decoding": ["model.decoding"],
    "dry_run": ["runs.dry_run"],
    "errors": ["common.errors"],
    "features": ["model.features"],
    "folders": ["common.files", "runs.outputs"],
    "frozen": ["model.frozen_layers"],
    "geometry": [],
    "hub": ["common.weights", "common.tensors"],
    "items": ["benchmarks.base", "benchmarks.rows", "media.references"],
    "ledger": ["runs.ledger"],
    "limits": ["common.limits"],
    "loader": ["runs.loader", "runs.feeding"],
    "marks": ["data.spar_marks"],
    "media": ["media.images", "media.resize"],
    "mix": ["data.conversations"],
    "model": ["model.batch", "model.vlm"],
    "optimizer": ["runs.optimizer"],
    "plots": ["reports.plots", "reports.tables", "reports.pages"],
    "pooling": ["topology.pooling"],
    "probe_reports": ["reports.probe_pages", "reports.probe_plots"],
    "ranks": ["common.ranks"],
    "raycast": ["data.raycast"],
    "records": ["common.json_files"],
    "released": ["model.released"],
    "replies": ["benchmarks.replies"],
    "runs": [],
    "samples": ["model.inputs", "model.packing"],
    "sources": ["model.checkpoint", "model.adapter_files"],
    "stats": ["reports.stats"],
    "store": ["model.cache"],
    "synspat": ["data.scenes", "data.cameras", "data.answers"],
    "tables": ["reports.tables", "reports.comparison"],
    "topology": ["topology.basis", "topology.maps", "topology.probes"],
    "validation": ["topology.validation"],
    "video": ["media.video"],
}
FREE_FLAGS = ("merge", "show")  # of single scripts, which now name their own

# (old module, old name) -> a function that makes what the name stood for.
ADAPTERS: dict[tuple[str, str], Callable[[], Any]] = {}


# --- The import hook ---


def _new(module: str) -> Any:
    return importlib.import_module(f"topofuse.{module}")


def _look_up(module: ModuleType, name: str) -> Any:
    """A module's `__getattr__`, which Python calls only for a name that the module lacks."""
    old = module.__name__.removeprefix("topofuse.")
    if (old, name) in ADAPTERS:
        return ADAPTERS[old, name]()
    is_submodule = PathFinder.find_spec(name, vars(module).get("__path__", [])) is not None
    if not name.startswith("__") and not is_submodule:
        for place in NOW_IN[old]:
            if name in vars(_new(place)):
                return getattr(_new(place), name)
    raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")


class _Finder(MetaPathFinder, Loader):
    """Makes an empty module for each one that is gone, and lets the others answer to their old names too."""

    def find_spec(self, fullname: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        if package != "topofuse" or name not in NOW_IN:
            return None
        spec: Any = PathFinder.find_spec(fullname, list(path or [])[:1])
        if spec is None or spec.loader is None:
            return ModuleSpec(fullname, self)
        run_its_code = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            run_its_code(module)
            self.exec_module(module)

        spec.loader.exec_module = exec_module
        return spec

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_look_up, module)


def install() -> None:
    sys.meta_path.insert(0, _Finder())


def old_function(module: str, name: str) -> Callable[[Any], Any]:
    """Give the decorated function this old name."""

    def register(function: Any) -> Any:
        ADAPTERS[module, name] = lambda: function
        return function

    return register


def old_class(module: str, name: str) -> Callable[[Callable[[], Any]], Any]:
    """The decorated function makes the class with this old name, once."""

    def register(make: Callable[[], Any]) -> Any:
        ADAPTERS[module, name] = cache(make)
        return ADAPTERS[module, name]

    return register


def renamed(module: str, name: str, new_module: str, new_name: str) -> None:
    ADAPTERS[module, name] = lambda: getattr(_new(new_module), new_name)


renamed("geometry", "GeometryEncoder", "geometry", "open_encoder")
renamed("loader", "check_flags", "runs.loader", "check_batching")
renamed("pooling", "counts", "topology.pooling", "ratio_count")
renamed("sources", "checkpoints", "model.checkpoint", "checkpoints_of")
renamed("synspat", "read", "data.scenes", "read_questions")
renamed("synspat", "fingerprint", "data.scenes", "fingerprint_questions")
ADAPTERS["cli", "VGGT"] = lambda: "facebook/VGGT-1B"


# --- Flags and output folders ---


def _flags(args: Any, unrecorded: Sequence[str] = ()) -> Any:
    return _new("cli").record(args, FREE_FLAGS, unrecorded)


@old_function("folders", "describe")
def _describe(args: Any, folder: Any, unrecorded: Sequence[str] = ()) -> Any:
    return _new("runs.outputs").describe(_flags(args, unrecorded), folder)


@old_function("folders", "claim")
def _claim(manifest: str, args: Any, inputs: Any, unrecorded: Sequence[str] = ()) -> Any:
    return _new("runs.outputs").claim(args.out, manifest, _flags(args, unrecorded), inputs)


@old_function("ranks", "claim")
def _claim_together(manifest: str, args: Any, inputs: Any, unrecorded: Sequence[str] = ()) -> Any:
    return _new("runs.outputs").claim_together(args.out, manifest, _flags(args, unrecorded), inputs)


@old_class("cli", "Part")
def _part() -> Any:
    from topofuse.data.conversations import Part as NewPart

    class Part(NewPart):
        @staticmethod
        def parse(text: str) -> Any:
            return _new("cli").data_source(text)

    return Part


# --- Models ---


@old_class("store", "Store")
def _store() -> Any:
    from topofuse.model.cache import TensorCache

    class Store(TensorCache):
        @classmethod
        def of(cls, args: Any, plain: bool = False) -> Any:
            return cls(memory_bytes=0) if plain else cls(args.cache_dir, args.cache_size)

    return Store


@old_class("sources", "Source")
def _source() -> Any:
    from topofuse.model.spec import ModelSpec

    class Source(ModelSpec):
        @property
        def baseline(self) -> Any:
            return self.flags.get("baseline")

    return Source


@old_function("sources", "open_source")
def _open_source(
    name: str, resize: Any = None, clips_as: Any = None, *, defaults: Any = None, backbone_only: bool = False
) -> Any:
    from topofuse.model import checkpoint
    from topofuse.model.preprocessing import TRAINING, Preprocessing

    rule, entry = defaults or (None, None)
    default = Preprocessing(TRAINING if rule == "paper" else rule, None if entry == "auto" else entry)
    return _source()(**vars(checkpoint.find(name, Preprocessing(resize, clips_as), default, backbone_only)))


@old_function("model", "settle_dtype")
def _settle_dtype(args: Any, device: Any) -> None:
    args.dtype = _new("common.devices").pick_dtype(args.dtype, device)


@old_class("model", "Vlm")
def _vlm() -> Any:
    from topofuse.model import batch, checkpoint, vlm
    from topofuse.topology.pooling import object_vectors

    class Vlm(vlm.Vlm):
        def __init__(self, source: Any, device: Any, dtype: str, store: Any = None) -> None:
            super().__init__(source, checkpoint.load_stock(source.weights, device, dtype), store)
            self.source = source
            checkpoint.load_tuned_parts(self)

        def pad(self, samples: Any, pad_left: bool = False) -> Any:
            return batch.pad(self.backbone, self.stock, samples, pad_left)

        def pool_objects(self, sample: Any, layers: Any) -> Any:
            return object_vectors(self, sample, layers), sample.objects.valid

        def save(self, folder: Any, flags: Any) -> None:
            checkpoint.save(self, folder, flags)

        def save_merged(self, folder: Any) -> None:
            checkpoint.save_merged(self, folder)

    return Vlm


@old_function("frozen", "collator")
def _collator(model: Any, args: Any) -> Any:
    return model.collate if args.no_frozen_cache else _new("model.frozen_layers").collator(model, args.max_tokens)


# --- Training ---


@old_class("runs", "Run")
def _run() -> Any:
    from topofuse.runs.checkpoints import RUN_MANIFEST, Checkpoints, has_finished
    from topofuse.runs.log import TrainingLog
    from topofuse.topology.validation import collapse

    class Run:
        def __init__(self, args: Any, inputs: Any) -> None:
            self.args = args
            self.out = args.out
            self.manifest = _claim_together(RUN_MANIFEST, args, inputs)
            self.finished = has_finished(args.out)
            self.store = _store().of(args, plain=args.no_frozen_cache)
            self._log = TrainingLog(args.out, args.steps, args.max_skipped, self.store)
            self.log_path = self._log.path
            self.validation_path = self._log.validation_path

        def resume(self, optimizer: Any) -> int:
            self._checkpoints = Checkpoints(self.args, self.manifest["flags"], optimizer, self._log)
            return self._checkpoints.resume(None)

        def log(self, step: Any, terms: Any, lr: float, grad_norm: float, **more: Any) -> None:
            for of_micro_batch in terms:
                self._log.add(**of_micro_batch)
            self._log.end_step(step, lr, grad_norm, **more)

        def log_validation(self, step: int, measured: Any) -> None:
            self._log.add_validation(step, measured, collapse(self._log.first_validation() or measured, measured))

        def checkpoint_if_due(self, step: int, model: Any, optimizer: Any) -> None:
            self._checkpoints.save_if_due(step, model)

        def finish(self, model: Any) -> None:
            self._checkpoints.finish(model)

    return Run


@old_function("mix", "SampleLoader")
def _sample_loader(backbone: Any, args: Any) -> Any:
    return _new("runs.loader").ConversationLoader(backbone, args)


@old_function("dry_run", "check")
def _dry_run(backbone: Any, rows: Any, args: Any) -> None:
    _new("runs.dry_run").check(backbone, rows, args, args, args.out, _flags(args))


@old_function("validation", "measure")
def _measure(model: Any, train: Any, val: Any, bases: Any, args: Any) -> Any:
    from topofuse.topology.pooling import Pooling
    from topofuse.topology.validation import Validation

    pooling = Pooling(args.pool, args.threshold, args.frames)
    return Validation(train, val, args.eval_scenes, pooling, bases, args.baseline == "cogmap").measure(model)


@old_function("synspat", "reply_tokens")
def _reply_tokens(baseline: Any) -> int:
    return _new("benchmarks.synspat").reply_tokens([], None, writes_map=baseline == "cogmap")


@old_function("synspat", "score")
def _score(question: Any, reply: str) -> float:
    synspat = _new("benchmarks.synspat")
    return synspat.score(synspat.as_item(question, synspat.BlindGuesser([])), reply)[0]


# --- Probing ---


@old_function("pooling", "scene_sample")
def _scene_sample(
    backbone: Any, clip: Any, frames: Any, pool: str, threshold: float, question: str = "", answer: Any = None
) -> Any:
    pooling = _new("topology.pooling")
    return pooling.scene_sample(backbone, clip, pooling.Pooling(pool, threshold, frames), question, answer)


@old_function("pooling", "coverage")
def _coverage(backbone: Any, masks: Any, objects: int, layout: Any) -> Any:
    return _new("topology.pooling").coverage(backbone, masks, range(objects), layout)


def _objects_in_order(clip: Any, valid: Any) -> Any:
    """The old scripts take a clip's rows to be all its objects, in order."""
    import torch

    if not 0 < len(clip.names) <= _new("common.limits").OBJECTS:
        raise _new("common.errors").UserError(f"{clip.id} has {len(clip.names)} objects, and this script takes 1 to 64")
    valid = valid[: len(clip.names)].cpu()
    return _new("topology.pooling").PooledObjects(valid, torch.arange(len(valid)))


@old_function("activations", "write")
def _write(probe: Any, clip: Any, pooled: Any, valid: Any, skipped: str = "") -> None:
    if len(valid) != len(clip.names):
        raise _new("common.errors").UserError("this copy of probe.py predates --pool tokens and scans of many objects")
    _new("runs.activations").write(probe, clip, pooled, _objects_in_order(clip, valid), skipped)


@old_function("activations", "read")
def _read(probe: Any, clips: Any, layer: Any) -> Any:
    from torch.nn.utils.rnn import pad_sequence

    activations = _new("runs.activations")
    if layer is None:
        return pad_sequence([activations.read_objects(probe, clip).valid for clip in clips], batch_first=True)
    return activations.read_layer(probe, clips, layer)


@old_class("topology", "Truth")
def _truth() -> Any:
    from topofuse.topology.truth import GroundTruth, ground_truth

    class Truth(GroundTruth):
        def __init__(self, valid: Any, color: Any, shape: Any, coords: Any, floor: Any, trajectory: Any) -> None:
            super().__init__(valid, {"color": color, "shape": shape}, coords, floor, coords[..., 2:], trajectory)
            self.color = color
            self.shape = shape

        @classmethod
        def of(cls, clips: Any, valid: Any) -> Any:
            objects = [_objects_in_order(clip, row) for clip, row in zip(clips, valid, strict=True)]
            new = ground_truth(clips, objects, valid.device)
            labels = list(new.labels.values()) or [new.valid.long() * 0]
            truth = cls(new.valid, labels[0], labels[-1], new.coords, new.floor, new.trajectory)
            truth.labels = new.labels  # so a scan reports no accuracy for a colour or a shape that it does not have
            return truth

    return Truth


@old_function("topology", "identity_basis")
def _identity_basis(vectors: Any, color: Any, shape: Any, method: str, rank: Any) -> Any:
    return _new("topology.basis").fit_basis(vectors, [color, shape], None, method, rank)


@old_class("probe_reports", "METRICS")
def _metrics() -> Any:
    plots = _new("reports.probe_plots")
    names = [
        "ratio",
        "rsa",
        "eigenmap",
        "effective_rank",
        "color_knn",
        "shape_knn",
        "position_r2",
        "world_r2",
        "size_r2",
    ]
    names += ["color_variance", "shape_variance", "position_variance"]
    chance = {"color_knn": 1 / 8, "shape_knn": 1 / 3}
    return {name: plots.METRICS.get(name, (plots.title(name), chance.get(name))) for name in names}


@old_function("probe_reports", "scene_maps")
def _scene_maps(clip: Any, frames: Any, valid: Any, maps: Any, path: Any) -> Any:
    import numpy as np

    names = [clip.names[index] for index in valid]
    true = np.array(clip.coords)[valid, :2]
    return _new("reports.probe_plots").scene_maps(frames, names, true, maps, len(maps) // 2, path)
