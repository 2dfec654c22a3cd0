"""A probe folder's stored object vectors: one file per clip, so that extraction resumes and memory stays flat.

Axes: C clips, n objects, L layers, D the decoder's width.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from topofuse.common import files
from topofuse.common.errors import UserError
from topofuse.common.json_files import Json
from topofuse.common.weights import open_tensors, read_tensors
from topofuse.data.scenes import Clip
from topofuse.topology.pooling import NO_OBJECT, PooledObjects, no_objects

# Of a file's tensors, the last two are there only where its rows are not simply the scene's objects in order.
TENSORS = ("pooled", "valid", "index", "token_grid")


def path(probe: Path, clip: Clip) -> Path:
    return probe / "activations" / f"{files.digest(clip.scene_id, clip.trajectory)}.safetensors"


def _checksum(tensors: dict[str, Tensor]) -> str:
    return files.digest(*(tensors[name].numpy().tobytes() for name in TENSORS if name in tensors))


def write(probe: Path, clip: Clip, pooled: Tensor, objects: PooledObjects, skipped: str = "") -> None:
    """Store a clip's vectors (L, n, D)."""
    tensors = {"pooled": pooled, "valid": objects.valid}
    if not torch.equal(objects.index, torch.arange(len(objects.index))):
        tensors["index"] = objects.index
    if objects.token_grid is not None:
        tensors["token_grid"] = objects.token_grid
    with files.atomic(path(probe, clip)) as scratch:
        save_file(
            tensors,
            scratch,
            {"clip": clip.id, "skipped": files.without_folders(skipped), "checksum": _checksum(tensors)},
        )


def skip(probe: Path, clip: Clip, layers: int, width: int, reason: str) -> None:
    """A clip that cannot be read has no valid object, so no metric counts it."""
    write(probe, clip, torch.zeros(layers, 1, width), no_objects(), reason)


def lacking(probe: Path, clip: Clip) -> str:
    """Why the folder has no vectors of this clip, or nothing if it has."""
    stored = path(probe, clip)
    try:
        with open_tensors(stored) as file:
            metadata = file.metadata() or {}
        if metadata.get("checksum") != _checksum(read_tensors(stored)):
            return f"{stored} is damaged: its checksum is wrong"
    except (UserError, FileNotFoundError) as error:
        return str(error)
    return metadata["skipped"]


def read_objects(probe: Path, clip: Clip, with_structure: bool = False) -> PooledObjects:
    """Stored vectors may include those of walls, floors and ceilings. They count only `with_structure`."""
    with open_tensors(path(probe, clip)) as file:
        stored = {name: file.get_tensor(name).clone() for name in set(file.keys()) - {"pooled"}}
        skipped = file.metadata()["skipped"]
    valid = stored["valid"]
    if skipped:
        return PooledObjects(valid, torch.full((len(valid),), NO_OBJECT))
    index = stored.get("index", torch.arange(len(valid)))
    if with_structure or "token_grid" in stored:
        return PooledObjects(valid, index, stored.get("token_grid"))
    is_object = torch.isin(index, torch.tensor(clip.objects, dtype=torch.long))
    return PooledObjects(valid & is_object, index.where(is_object, NO_OBJECT))


def read_layer(probe: Path, clips: Sequence[Clip], layer: int) -> Tensor:
    """One layer's vectors (C, n, D), padded to the most objects."""
    parts = []
    for clip in clips:
        with open_tensors(path(probe, clip)) as file:
            parts.append(file.get_slice("pooled")[layer].clone())
    return pad_sequence(parts, batch_first=True)


def read_report(probe: Path) -> Json:
    if not (probe / "report.json").is_file():
        raise UserError(f"{probe} has no report.json; run `probe.py layers` to the end first")
    return files.read_stored(probe / "report.json")


def stored_in(probe: Path, report: Json) -> Path:
    """The probe folder that holds a report's vectors: its own, or the one whose vectors it analysed again."""
    if not report["flags"]["activations"]:
        return probe
    return probe / files.read_stored(probe / "probe.json")["flags"]["activations"]  # the report has only its name


def read_bases(probe: Path) -> list[Tensor]:
    """The identity basis (D, k) of every layer. Where none could be fitted, k is 0."""
    read_report(probe)
    bases = read_tensors(probe / "basis.safetensors")
    return [bases[f"layer_{layer}"] for layer in range(len(bases))]
