"""Folders of pretrained weights, given by path or by hub id, and how a checkpoint refers to them."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from safetensors import SafetensorError

from topofuse.common import files, json_files
from topofuse.common.errors import UserError
from topofuse.common.json_files import Json
from topofuse.common.tensors import check_keys

SETTINGS_FILES = [
    "*.json",
    "*.txt",
    "*.jinja",
    "*.model",
]  # with *.safetensors, all that is fetched: no code, no pickle


def download(hub_id: str, revision: str | None, patterns: list[str], kind: str = "model") -> Path:
    try:
        return Path(
            huggingface_hub.snapshot_download(hub_id, repo_type=kind, revision=revision, allow_patterns=patterns)
        )
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(f"{hub_id} is not a folder, and the hub did not supply it: {reason}") from error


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
        return cls(download(str(name), revision, SETTINGS_FILES), str(name))

    @cached_property
    def complete(self) -> Path:
        """The folder with its tensors in it. They are downloaded only now, so that mistakes are refused first."""
        return download(self.hub_id, self.folder.name, ["*.safetensors"]) if self.hub_id else self.folder

    def config(self) -> Json:
        return json_files.read_json(self.folder / "config.json") if (self.folder / "config.json").is_file() else {}

    def tensor_files(self) -> list[Path]:
        files = sorted(self.complete.glob("model*.safetensors"))
        if not files:
            raise UserError(f"{self} holds no model.safetensors; other weight formats are not read")
        return files

    @cached_property
    def digest(self) -> str:
        return files.digest(*self.tensor_files())

    def reference(self, seen_from: Path) -> Json:
        """What a checkpoint in `seen_from` stores to find these weights again, whether it moves with them or alone."""
        if self.hub_id:
            return {"hub_id": self.hub_id, "revision": self.folder.name, "digest": self.digest}
        paths = [files.relative(self.folder, seen_from), self.folder.resolve().as_posix()]
        return {"paths": paths, "digest": self.digest}

    @classmethod
    def follow(cls, reference: Json, seen_from: Path) -> "Weights":
        if "hub_id" in reference:
            return cls.find(reference["hub_id"], reference["revision"])
        for path in reference["paths"]:
            found = cls(seen_from / path)
            if any(found.folder.glob("model*.safetensors")) and reference.get("digest") in (None, found.digest):
                return found
        raise UserError(
            f"{seen_from} needs the weights that were in {reference['paths'][-1]}; they are gone or changed"
        )

    def load(self, model_class: Any, device: torch.device, dtype: torch.dtype, **options: Any) -> Any:
        """A frozen stock model. transformers would fill a missing tensor at random; here that is an error."""
        self.tensor_files()
        try:
            model, report = model_class.from_pretrained(
                None if "state_dict" in options else self.folder, dtype=dtype, device_map=device,
                attn_implementation="sdpa", use_safetensors=True, output_loading_info=True,
                ignore_mismatched_sizes=True, **options,
            )  # fmt: skip
        except SafetensorError as error:
            raise UserError(f"the weights in {self} are damaged: {error}") from error
        check_keys(self, report["missing_keys"], report["unexpected_keys"])
        for key, found, expected in report["mismatched_keys"]:
            raise UserError(f"{self}: {key} is {tuple(found)}, and should be {tuple(expected)}")
        return model.requires_grad_(False).eval()


VGGT = "facebook/VGGT-1B"
