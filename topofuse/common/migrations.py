"""What earlier releases stored, brought to today's format at the point where it is read.

Nothing on disk is rewritten, and no other code knows what an older folder lacks. tests/stored/ has the folders.
"""

from pathlib import Path, PurePath, PureWindowsPath
from typing import Any

from packaging.version import Version

from topofuse.common import json_files
from topofuse.common.errors import UserError
from topofuse.common.json_files import Json

FORMAT = 2
FIRST_TRAINING_RESIZE = "crop:518"

# Format 1 and SpatialStack's own checkpoints record no output of their operator. This is what the operator that
# trained them gives at one small size, for each norm: see `trial_output` in model/same_code.py.
FIRST_TRIAL: Json = {"widths": [6, 10], "skip": 1, "pairs": [[0, -1], [1, 0], [2, 0]]}
FIRST_OUTPUTS = {
    "rms": [
        [0.4412442, 0.540579, 0.06414357, 0.08287233, 0.3507856],
        [0.9234995, 0.199168, 0.2831339, 0.1062934, 0.1290358],
    ],
    "layer": [
        [0.7246478, 0.5049795, 0.5155517, -0.2301304, 0.2977214],
        [0.9918191, 0.4770631, 0.3004664, 0.2636705, -0.3384958],
    ],
}


def first_operator(pairs: list, width: int, norm: str) -> Json:
    """The record of SpatialStack's operator, for a checkpoint that has none."""
    trial = FIRST_TRIAL | {"settings": {"width": 8, "norm": norm}, "output": FIRST_OUTPUTS[norm]}
    settings = {"width": width, "norm": norm}
    return {"class": "LayeredFusion", "file": "train_fusion.py", "pairs": pairs, "settings": settings, "trial": trial}


def migrate(path: Path, stored: Json) -> Json:
    """The content of a JSON file that a script wrote, or one row of a log, as this release would have written it."""
    if path.suffix == ".jsonl":
        return _log_row(stored)
    if stored["format"] == FORMAT:
        return stored

    flags = stored.get("flags", {})
    if path.name in ("topofuse.json", "topofuse_training.json"):
        _checkpoint(stored)
    elif "model" in flags:
        _flags(path, flags)
    if "scorer" in stored:  # an evaluation's results
        stored.setdefault("model", PurePath(flags["model"]).name if "model" in flags else None)
        stored.setdefault("seen", None)
    if "extraction" in stored:  # a probe's report
        stored.setdefault("chance", {})

    # A digest that was not taken is None, which goes with any content.
    for name, detail in (("data", "data.scenes"), ("geometry", "geometry.class")):
        if name in stored.get("inputs", {}):
            stored["inputs"].setdefault(detail, None)
    return stored | {"format": FORMAT}


def _last_names(value: Any) -> Any:
    """Format 1 kept paths among a checkpoint's flags, which would pass into cards and into merged/."""
    if isinstance(value, dict):
        return {name: _last_names(entry) for name, entry in value.items() if name != "root"}
    if isinstance(value, list):
        return [_last_names(entry) for entry in value]
    if isinstance(value, str) and ("/" in value or "\\" in value):
        return PureWindowsPath(value).name  # it takes either slash
    return value


def _checkpoint(stored: Json) -> None:
    flags = stored["flags"] = _last_names(stored.get("flags", {}))
    stored.setdefault("heads", [])
    stored["trained_on"] = {}  # its places are not known
    stored["writes_map"] = flags.get("baseline") == "cogmap"
    stored["geometry_control"] = "none"
    if fusion := stored.get("fusion"):
        stored["geometry_control"] = flags.get("geometry_control") or "none"
        encoder = fusion.get("own_encoder") or {"class": None, "weights": fusion["geometry"]}
        stored["fusion"] = {
            "encoder": encoder | {"file": None, "trial": None},
            "operator": first_operator(fusion["pairs"], fusion["width"], fusion.get("norm", "rms")),
        }


def _flags(path: Path, flags: Json) -> None:
    """Format 1 left a flag null, or out, where today that would mean something else."""
    # Vectors that were analysed again are a control's if the probe that made them was one.
    source = path.parent / (flags.get("activations") or ".") / "probe.json"
    if flags.get("activations") and source.is_file():
        flags["geometry_control"] = json_files.read_json(source)["flags"].get("geometry_control")
    flags["geometry_control"] = flags.get("geometry_control") or "none"  # no control was inherited

    if "pack" in flags:
        flags["pack_size"] = 0  # a pack had no limit
    if "merger_width" in flags:
        flags["merger_width"] = flags["merger_width"] or 4096
        flags["merger_norm"] = flags.get("merger_norm") or "rms"
        flags["allow_vsibench"] = True  # no row was left out


def left_resize_open(out: Path | None) -> bool:
    """Whether --out holds work of format 1 that left --resize null, and so keeps that format's defaults.

    They trained with FIRST_TRAINING_RESIZE and never tiled. `_flags` cannot fill in the rule, which depends on the
    model. Today's format always records it.
    """
    manifests = [out / name for name in ("run.json", "eval.json") if out and (out / name).is_file()]
    return any(json_files.read_json(path).get("flags", {}).get("resize") is None for path in manifests)


def _log_row(row: Json) -> Json:
    """A log has no format number, and a resumed one has rows of both formats. So a row is known by its fields."""
    if "samples" in row:  # a step of training
        row.setdefault("left_out", {})
        row.setdefault("media", [None] * len(row["samples"]))
    if "margin" in row:  # a trial of steering
        row.setdefault("unpushed_margin", None)
    if "prediction" in row:
        row.setdefault("place", None)
        row.setdefault("visual_tokens", None)
        row.setdefault("view_digest", "squashed" if row.pop("squashed", False) else None)
    if "prediction" in row and "picture" not in row:
        row.setdefault("question", None)
        digest = row.get("media_digest")
        row["picture"] = f"frames/{digest.replace('/', '-')}.jpg" if digest else None

        # A digest with a slash covered only some of a folder's frames. Then the files' sizes are all that is left.
        stamp = row.pop("media", None)
        depth = row.pop("depth_digest", "")
        if digest and "/" not in digest:
            row["media_digest"] = digest + depth
        else:
            row["media_digest"] = f"sizes:{stamp}{depth}" if stamp else None
    return row


def began_before(release: str, manifest: Json) -> bool:
    return Version(manifest["versions"]["topofuse"]) < Version(release)


def read_otherwise(out: Path, manifest: Json, what: str) -> UserError:
    """Work that would go on under other rules than it began with is refused with this."""
    release = manifest["versions"]["topofuse"]
    advice = "choose another --out"
    if (out / "checkpoints").is_dir():
        advice += "; its checkpoints still open as --model"
    return UserError(f"--out {out} cannot go on: release {release} began it, and {what}; {advice}")
