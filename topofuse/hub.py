"""Folders of pretrained weights, given by path or by hub id, and how a checkpoint refers to them."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from safetensors import SafetensorError, safe_open

from topofuse import folders
from topofuse.errors import UserError

FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.safetensors"]  # never code, never a pickle


@dataclass(frozen=True)
class Weights:
    folder: Path
    hub_id: str | None = None

    def __str__(self) -> str:
        return self.hub_id or str(self.folder)

    @classmethod
    def find(cls, name: str | Path, revision: str | None = None) -> "Weights":
        if Path(name).is_dir():
            return cls(Path(name))
        if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(name)):
            raise UserError(f"{name} is neither a folder nor a hub id of the form owner/name")
        try:
            folder = huggingface_hub.snapshot_download(
                str(name), revision=revision, allow_patterns=FILES, ignore_patterns=["*/*"]
            )
        except (OSError, ValueError) as error:
            reason = str(error).strip().splitlines()[0]
            raise UserError(f"{name} is not a folder, and the hub did not supply it: {reason}") from error
        return cls(Path(folder), str(name))

    def tensor_files(self) -> list[Path]:
        files = sorted(self.folder.glob("model*.safetensors"))
        if not files:
            raise UserError(f"{self} holds no model.safetensors; other weight formats are not read")
        return files

    @cached_property
    def digest(self) -> str:
        return folders.digest(*self.tensor_files())

    def reference(self, seen_from: Path) -> folders.Json:
        """What a checkpoint in `seen_from` stores to find these weights again, whether it moves with them or alone."""
        if self.hub_id:
            return {"hub_id": self.hub_id, "revision": self.folder.name, "digest": self.digest}
        paths = [folders.relative(self.folder, seen_from), self.folder.resolve().as_posix()]
        return {"paths": paths, "digest": self.digest}

    @classmethod
    def follow(cls, reference: folders.Json, seen_from: Path) -> "Weights":
        if "hub_id" in reference:
            return cls.find(reference["hub_id"], reference["revision"])
        for path in reference["paths"]:
            found = cls(seen_from / path)
            if any(found.folder.glob("model*.safetensors")) and reference.get("digest") in (None, found.digest):
                return found
        raise UserError(
            f"{seen_from} needs the weights that were in {reference['paths'][-1]}; they are gone or changed"
        )

    def load(self, auto_class: Any, device: torch.device, dtype: torch.dtype) -> Any:
        """A frozen stock model. transformers would fill a missing tensor at random; here that is an error."""
        try:
            model, report = auto_class.from_pretrained(
                self.folder, dtype=dtype, device_map=device, attn_implementation="sdpa", use_safetensors=True,
                trust_remote_code=False, output_loading_info=True,
            )  # fmt: skip
        except SafetensorError as error:
            raise UserError(f"the weights in {self} are damaged: {error}") from error
        check_keys(self, report["missing_keys"], report["unexpected_keys"])
        return model.requires_grad_(False).eval()


def check_keys(where: object, missing: Any, unexpected: Any) -> None:
    problems = [
        f"{kind} tensors {', '.join(sorted(keys)[:5])}" + (f" and {len(keys) - 5} more" if len(keys) > 5 else "")
        for kind, keys in (("missing", missing), ("unexpected", unexpected))
        if keys
    ]
    if problems:
        raise UserError(f"{where}: {'; '.join(problems)}")


def open_tensors(path: Path) -> Any:
    """A safetensors file whose tensors are read only when asked for."""
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise UserError(f"{path} is damaged: {error}") from error


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    with open_tensors(path) as file:
        return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (not a dict)


def check_tensors(where: object, found: dict[str, torch.Tensor], expected: dict[str, torch.Tensor]) -> None:
    check_keys(where, expected.keys() - found.keys(), found.keys() - expected.keys())
    for key, tensor in expected.items():
        if found[key].shape != tensor.shape:
            raise UserError(f"{where}: {key} is {tuple(found[key].shape)}, and should be {tuple(tensor.shape)}")
