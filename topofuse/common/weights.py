"""Folders of pretrained weights, given by path or by Hugging Face id, and how a checkpoint refers to them."""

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

VGGT = "facebook/VGGT-1B"

# These and *.safetensors are all that is downloaded of a model, so no code and no pickle is ever fetched.
SETTINGS_FILES = ["*.json", "*.txt", "*.jinja", "*.model"]


def download(hub_id: str, revision: str | None, patterns: list[str], kind: str = "model") -> Path:
    """Fetch the matching files of a Hugging Face model or dataset. Returns their folder, named after its revision."""
    try:
        folder = huggingface_hub.snapshot_download(hub_id, repo_type=kind, revision=revision, allow_patterns=patterns)
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(f"{hub_id} is not a folder, and the hub did not supply it: {reason}") from error
    return Path(folder)


@dataclass(frozen=True)
class Weights:
    """A model's folder. One from the Hugging Face Hub holds only its settings until its tensors are needed."""

    folder: Path
    hub_id: str | None = None

    def __str__(self) -> str:
        return self.hub_id or str(self.folder)

    @classmethod
    def find(cls, name: str | Path, revision: str | None = None) -> "Weights":
        """The folder of this name if there is one, and otherwise the Hugging Face model with this id."""
        if Path(name).is_dir():
            return cls(Path(name))
        if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(name)):
            raise UserError(f"{name} is neither a folder nor a hub id of the form owner/name")
        hub_id = str(name)
        return cls(download(hub_id, revision, SETTINGS_FILES), hub_id)

    @cached_property
    def complete(self) -> Path:
        """The folder with its tensors in it. They are downloaded only now, so that mistakes are refused first."""
        if not self.hub_id:
            return self.folder
        return download(self.hub_id, revision=self.folder.name, patterns=["*.safetensors"])

    def config(self) -> Json:
        """The content of config.json, or nothing if there is no such file."""
        path = self.folder / "config.json"
        return json_files.read_json(path) if path.is_file() else {}

    def tensor_files(self) -> list[Path]:
        paths = sorted(self.complete.glob("model*.safetensors"))
        if not paths:
            raise UserError(f"{self} holds no model.safetensors; other weight formats are not read")
        return paths

    @cached_property
    def digest(self) -> str:
        """A hash of the tensor files, which identifies these weights wherever they are kept."""
        return files.digest(*self.tensor_files())

    def reference(self, seen_from: Path) -> Json:
        """What a checkpoint in `seen_from` stores to find these weights again, whether it moves with them or alone."""
        if self.hub_id:
            return {"hub_id": self.hub_id, "revision": self.folder.name, "digest": self.digest}
        paths = [files.relative(self.folder, seen_from), self.folder.resolve().as_posix()]
        return {"paths": paths, "digest": self.digest}

    @classmethod
    def follow(cls, reference: Json, seen_from: Path) -> "Weights":
        """The weights that a stored `reference` names. A folder is accepted only if its tensors are unchanged."""
        if "hub_id" in reference:
            return cls.find(reference["hub_id"], reference["revision"])
        for path in reference["paths"]:
            found = cls(seen_from / path)
            has_tensors = any(found.folder.glob("model*.safetensors"))
            if has_tensors and reference.get("digest") in (None, found.digest):
                return found
        raise UserError(
            f"{seen_from} needs the weights that were in {reference['paths'][-1]}; they are gone or changed"
        )

    def load(self, model_class: Any, device: torch.device, dtype: torch.dtype, **options: Any) -> Any:
        """A frozen stock model. transformers would fill a missing tensor at random; here that is an error."""
        self.tensor_files()  # downloads the tensors, or refuses a folder that has none
        options = {"attn_implementation": "sdpa"} | options
        folder = None if "state_dict" in options else self.folder  # transformers takes one or the other
        try:
            model, report = model_class.from_pretrained(
                folder,
                dtype=dtype,
                device_map=device,
                use_safetensors=True,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that the report lists them, and we can name one below
                **options,
            )
        except SafetensorError as error:
            raise UserError(f"the weights in {self} are damaged: {error}") from error
        check_keys(self, report["missing_keys"], report["unexpected_keys"])
        for key, found, expected in report["mismatched_keys"]:
            raise UserError(f"{self}: {key} is {tuple(found)}, and should be {tuple(expected)}")
        return model.requires_grad_(False).eval()
