"""A probe folder's stored object vectors: one file per clip, so that extraction resumes and memory stays flat."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from topofuse.common import files
from topofuse.common.errors import UserError
from topofuse.common.json_files import Json
from topofuse.common.tensors import open_tensors, read_tensors
from topofuse.data.scenes import Clip


def path(probe: Path, clip: Clip) -> Path:
    return probe / "activations" / f"{files.digest(clip.scene_id, clip.trajectory)}.safetensors"


def _checksum(tensors: dict[str, Tensor]) -> str:
    return files.digest(*(tensors[name].numpy().tobytes() for name in ("pooled", "valid")))


def write(probe: Path, clip: Clip, pooled: Tensor, valid: Tensor, skipped: str = "") -> None:
    tensors = {"pooled": pooled, "valid": valid}
    with files.atomic(path(probe, clip)) as scratch:
        save_file(tensors, scratch, {"clip": clip.id, "skipped": skipped, "checksum": _checksum(tensors)})


def skip(probe: Path, clip: Clip, layers: int, width: int, reason: str) -> None:
    """A clip that cannot be read has no valid object, so no metric counts it."""
    objects = len(clip.names)
    write(probe, clip, torch.zeros(layers, objects, width), torch.zeros(objects, dtype=torch.bool), reason)


def lacking(probe: Path, clip: Clip) -> str:
    """Why the folder has no vectors of this clip, or nothing if it has."""
    try:
        with open_tensors(path(probe, clip)) as file:
            if file.metadata().get("checksum") != _checksum({name: file.get_tensor(name) for name in file.keys()}):  # noqa: SIM118
                return f"{path(probe, clip)} is damaged: its checksum is wrong"
            return file.metadata()["skipped"]
    except (UserError, FileNotFoundError) as error:
        return str(error)


def read(probe: Path, clips: Sequence[Clip], layer: int | None) -> Tensor:
    """One layer's vectors (C, n, D), or for None which objects are valid (C, n); padded to the most objects."""
    parts = []
    for clip in clips:
        with open_tensors(path(probe, clip)) as file:
            parts.append((file.get_tensor("valid") if layer is None else file.get_slice("pooled")[layer]).clone())
    return pad_sequence(parts, batch_first=True)


def read_report(probe: Path) -> Json:
    if not (probe / "report.json").is_file():
        raise UserError(f"{probe} has no report.json; run `probe.py layers` to the end first")
    return files.read_stored(probe / "report.json")


def stored_in(probe: Path, report: Json) -> Path:
    """The probe folder that holds a report's vectors: its own, or the one that --activations named."""
    return probe / (report["flags"]["activations"] or ".")


def read_bases(probe: Path) -> list[Tensor]:
    """The identity basis (D, k) of every layer."""
    read_report(probe)
    bases = read_tensors(probe / "basis.safetensors")
    return [bases[f"layer_{layer}"] for layer in range(len(bases))]
