"""Folders of pretrained weights, by path or Hugging Face id: their tensors, and how a checkpoint names them."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from huggingface_hub.errors import GatedRepoError, HFValidationError, OfflineModeIsEnabled
from safetensors import SafetensorError, safe_open

from topofuse.common import files, json_files
from topofuse.common.errors import UserError
from topofuse.common.json_files import Json

# --- Safetensors files, checked against the names and shapes that a model expects ---


def _first_five(keys: Collection[str]) -> str:
    listed = ", ".join(sorted(keys)[:5])
    if len(keys) > 5:
        listed += f" and {len(keys) - 5} more"
    return listed


def check_keys(where: object, missing: Collection[str], unexpected: Collection[str]) -> None:
    """Refuse weights that have missing or unexpected tensors, and name some of each."""
    problems = []
    if missing:
        problems.append(f"missing tensors {_first_five(missing)}")
    if unexpected:
        problems.append(f"unexpected tensors {_first_five(unexpected)}")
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


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that has not been read yet."""

    file: Path
    key: str
    shape: tuple[int, ...]


def read_indexed(stored: Mapping[str, StoredTensor]) -> Iterator[tuple[str, torch.Tensor]]:
    """Read these tensors one at a time, each with its name. Every file is opened only once."""
    paths = dict.fromkeys(tensor.file for tensor in stored.values())
    for path in paths:
        with open_tensors(path) as file:
            for name, tensor in stored.items():
                if tensor.file == path:
                    yield name, file.get_tensor(tensor.key)


def _read_one(stored: StoredTensor) -> torch.Tensor:
    with open_tensors(stored.file) as file:
        return file.get_tensor(stored.key)


def index_tensors(files: Sequence[Path], rename: Callable[[str], str | None]) -> dict[str, StoredTensor]:
    """The tensors to which `rename` gives a name. Two keys may get one name only if they hold the same values."""
    index: dict[str, StoredTensor] = {}
    for path in files:
        with open_tensors(path) as file:
            for key in file.keys():  # noqa: SIM118 (not a dict)
                name = rename(key)
                if name is None:
                    continue
                earlier = index.get(name)
                if earlier and not torch.equal(_read_one(earlier), file.get_tensor(key)):
                    raise UserError(f"{path}: {key} and {earlier.key} are the same tensor with different values")
                shape = tuple(file.get_slice(key).get_shape())
                index[name] = StoredTensor(path, key, shape)
    return index


def check_tensors(
    where: object,
    found: Mapping[str, torch.Tensor | StoredTensor],
    expected: Mapping[str, torch.Tensor],
    prefix: str = "",
) -> None:
    """Refuse `found` unless it has the names and shapes of `expected`. An error puts `prefix` before each name."""
    missing = [prefix + key for key in expected if key not in found]
    unexpected = [prefix + key for key in found if key not in expected]
    check_keys(where, missing, unexpected)
    for key, tensor in expected.items():
        found_shape = tuple(found[key].shape)
        expected_shape = tuple(tensor.shape)
        if found_shape != expected_shape:
            raise UserError(f"{where}: {prefix}{key} is {found_shape}, and should be {expected_shape}")


# --- Folders of weights ---


VGGT = "facebook/VGGT-1B"
MOVED_VARIABLE = "TOPOFUSE_WEIGHTS"  # lists folders in which to look for the weights that a checkpoint names
HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
LOCAL_ID = re.compile(r"(?P<name>[^/]*)@(?P<digest>[0-9a-f]{32})")  # no loader takes this for a hub id

# These and *.safetensors are all that is downloaded of a model, so no code and no pickle is ever fetched.
SETTINGS_FILES = ["*.json", "*.txt", "*.jinja", "*.model"]


def _why_not_downloaded(hub_id: str, error: BaseException) -> str:
    """The hub's client wraps its errors in each other, so all the causes are looked at."""
    causes = [error]
    while causes[-1].__cause__:
        causes.append(causes[-1].__cause__)
    reason = (str(causes[-1]).strip() or type(causes[-1]).__name__).splitlines()[0]
    statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}

    if any(isinstance(cause, GatedRepoError) for cause in causes):
        return f"{hub_id} is gated: accept its terms on its Hugging Face page, and log in with `hf auth login`"
    if statuses & {401, 403}:
        advice = "check the name; if it is private or gated, log in with `hf auth login`"
        return f"{hub_id} is not a folder, and the hub refused it: {advice}"
    if 404 in statuses or isinstance(causes[-1], HFValidationError | OfflineModeIsEnabled):
        return f"{hub_id} is not a folder, and the hub did not supply it: {reason}"
    return f"{hub_id} is not a folder, and its download failed ({reason}); run it again, and it carries on"


def download(hub_id: str, revision: str | None, patterns: list[str], kind: str = "model") -> Path:
    """Fetch the matching files of a Hugging Face model or dataset. Returns their folder, named after its revision."""
    try:
        folder = huggingface_hub.snapshot_download(hub_id, repo_type=kind, revision=revision, allow_patterns=patterns)
    except Exception as error:  # a dropped connection raises classes of the transport's own, which vary by release
        raise UserError(_why_not_downloaded(hub_id, error)) from error
    return Path(folder)


def _moved_folders() -> list[Path]:
    return [Path(name).expanduser() for name in os.environ.get(MOVED_VARIABLE, "").split(os.pathsep) if name]


def locations(models: Iterable["Weights"], run: Path) -> Json:
    """For a run's manifest: the folders of its local models by digest, whether it moves with them or alone."""
    found = {}
    for weights in models:
        if weights.is_fetched and not weights.hub_id:
            found[weights.digest] = [files.relative(weights.folder, run), weights.folder.resolve().as_posix()]
    return found


def _folders_in_manifest(checkpoint: Path, digest: str) -> list[Path]:
    """Where the run that holds a checkpoint last saw these weights. final/ lies one level below it, the others two."""
    folders = []
    for spelling in (Path(os.path.abspath(checkpoint)), checkpoint.resolve()):  # a link may lead into a run, or out
        for run in spelling.parents[:2]:
            if (run / files.RUN_MANIFEST).is_file():
                paths = json_files.read_json(run / files.RUN_MANIFEST).get("weights", {}).get(digest, [])
                folders += [(run / path).resolve() for path in paths]
    return list(dict.fromkeys(folders))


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
        if not HUB_ID.fullmatch(str(name)):
            raise UserError(f"{name} is neither a folder nor a hub id of the form owner/name")
        hub_id = str(name)
        return cls(download(hub_id, revision, SETTINGS_FILES), hub_id)

    @classmethod
    def unfetched(cls, hub_id: str) -> "Weights":
        """Stands for a model whose sizes are known by its id, in a dry run. Nothing is asked of the hub."""
        return cls(Path(hub_id), hub_id)

    @property
    def is_fetched(self) -> bool:
        return any(self.folder.glob("model*.safetensors"))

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

    @property
    def name(self) -> str:
        """What a card calls it."""
        return self.hub_id or files.last_name(self.folder)

    @property
    def public_id(self) -> str:
        """What an adapter calls its base. A bare name could be another model's, on the hub or in the working folder."""
        return self.hub_id or f"{self.name}@{self.digest}"

    def reference(self) -> Json:
        """What a checkpoint stores to know these weights again. It may be published, so it has no path."""
        if self.hub_id:
            return {"hub_id": self.hub_id, "revision": self.folder.name, "digest": self.digest}
        return {"name": self.name, "digest": self.digest}

    @classmethod
    def follow(cls, reference: Json, seen_from: Path) -> "Weights":
        """The weights that a stored `reference` names. A folder is accepted only if its tensors are unchanged."""
        if "built_in" in reference:
            return NoWeights(Path(reference["built_in"]))
        folders = [seen_from / path for path in reference.get("paths", [])]
        if "digest" in reference:
            folders += _folders_in_manifest(seen_from, reference["digest"])
            folders += _moved_folders()
        for found in map(cls, folders):
            if found.is_fetched and reference.get("digest") in (None, found.digest):
                return found
        if "hub_id" in reference:
            return cls.find(reference["hub_id"], reference["revision"])
        if not folders:
            problem = f"{seen_from} is not in its run's folder, whose {files.RUN_MANIFEST} says where its models are"
            raise UserError(f"{problem}; set {MOVED_VARIABLE} to the folder of the local model {reference['name']}")
        wanted = reference["paths"][-1] if "paths" in reference else reference["name"]
        raise UserError(
            f"{seen_from} needs the weights of {wanted}; they are gone or changed. "
            f"If they have moved, set {MOVED_VARIABLE} to their new folder"
        )

    @classmethod
    def named_by(cls, adapter: "Weights", name: str, revision: str | None) -> "Weights":
        """The base of a bare adapter. Another trainer stores no digest, so a moved one is known by its last folder."""
        if ours := LOCAL_ID.fullmatch(name):
            return cls.follow(ours.groupdict(), adapter.folder)

        # A QLoRA adapter names a quantized copy, which is called after the model that it was made from.
        last = Path(name).name
        unquantized = re.sub(r"(?i)([-_.](unsloth|bnb|awq|gptq|nf4|fp8|int[48]|[48]-?bits?))+$", "", last)
        moved = [folder for wanted in (unquantized, last) for folder in _moved_folders() if folder.name == wanted]
        if moved:
            base = cls.find(moved[0])
        elif name and Path(name).is_dir():
            base = cls(Path(name))
        elif HUB_ID.fullmatch(name):
            base = cls.find(name, revision)
        else:
            advice = f"set {MOVED_VARIABLE} to its folder, which must still be called {unquantized!r}"
            raise UserError(f"{adapter} is an adapter for {name!r}, which is not here; {advice}")
        if base.config().get("quantization_config"):
            raise UserError(
                f"{adapter} is an adapter for the quantized {name}, and opens on its unquantized checkpoint: set "
                f"{MOVED_VARIABLE} to a folder of that, called {unquantized!r}, or write its hub id or path as "
                "base_model_name_or_path in adapter_config.json"
            )
        return base

    def _without_values(self, model_class: Any, dtype: torch.dtype, config: Any) -> Any:
        """The model's shapes alone, from its config."""
        config = config or transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        with torch.device("meta"):
            build = getattr(model_class, "from_config", None) or model_class._from_config
            return build(config, dtype=dtype).requires_grad_(False).eval()

    def load(self, model_class: Any, device: torch.device, dtype: torch.dtype, **options: Any) -> Any:
        """A frozen stock model. transformers would fill a missing tensor at random; here that is an error."""
        if device.type == "meta":
            return self._without_values(model_class, dtype, options.get("config"))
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


@dataclass(frozen=True)
class NoWeights(Weights):
    """Stands in for those of an encoder that has none. `folder` is only its name."""

    def config(self) -> Json:
        return {}

    def tensor_files(self) -> list[Path]:
        return []

    @cached_property
    def digest(self) -> str:
        return str(self)

    def reference(self) -> Json:
        return {"built_in": str(self)}
