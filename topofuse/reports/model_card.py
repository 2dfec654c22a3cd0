"""The README.md of a saved model, made from its run: what it is, how to load it, and under which licences.

It is made to be published. The flags that it gets have no paths, and it names a local model by its last folder.
"""

import re

from topofuse import __version__
from topofuse.common import json_files
from topofuse.common.code import file_name
from topofuse.common.json_files import Json
from topofuse.common.weights import MOVED_VARIABLE, VGGT, Weights
from topofuse.geometry import BUILT_IN
from topofuse.model.checkpoint import opens_without_topofuse
from topofuse.model.vlm import Vlm
from topofuse.reports import tables

LICENCES = {
    VGGT: "non-commercial use only",
    "HuggingFaceTB/SmolVLM-256M-Instruct": "Apache-2.0",
    "facebook/dinov2-small": "Apache-2.0",
    "depth-anything/Depth-Anything-V2-Small-hf": "Apache-2.0",
}
FUSED = "> **This is a fused model.** It needs topofuse, since it also has to run the geometry encoder."
WITH_TOPOFUSE = """```python
import topofuse

model = topofuse.load("THIS_FOLDER_OR_ITS_HUB_ID")
print(model.ask("room.mp4", "What is left of the sofa?"))
```

In lmms-eval it is `--model topofuse --model_args pretrained=THIS_FOLDER_OR_ITS_HUB_ID`."""
WITH_TRANSFORMERS = """```python
from transformers import AutoModelForImageTextToText, AutoProcessor

model = AutoModelForImageTextToText.from_pretrained("THIS_FOLDER_OR_ITS_HUB_ID")
processor = AutoProcessor.from_pretrained("THIS_FOLDER_OR_ITS_HUB_ID")
```"""

WITH_REMOTE_CODE = """```python
from transformers import AutoModelForImageTextToText, AutoProcessor

model = AutoModelForImageTextToText.from_pretrained("THIS_FOLDER_OR_ITS_HUB_ID", trust_remote_code=True)
processor = AutoProcessor.from_pretrained("THIS_FOLDER_OR_ITS_HUB_ID", trust_remote_code=True)

content = [{"type": "video", "path": "room.mp4"}, {"type": "text", "text": "What is left of the sofa?"}]
inputs = processor.apply_chat_template(
    [{"role": "user", "content": content}],
    add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt",
).to(model.device)
tokens = model.generate(**inputs, max_new_tokens=128)
print(processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
```"""


# An adapter is opened with its base model's settings, and Qwen3.5's do not name the end of a turn.
WITH_PEFT = """```python
from peft import PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor, GenerationConfig

model = AutoModelForImageTextToText.from_pretrained("THE_BASE_MODEL")
model.generation_config = GenerationConfig.from_pretrained("THIS_FOLDER_OR_ITS_HUB_ID")
model = PeftModel.from_pretrained(model, "THIS_FOLDER_OR_ITS_HUB_ID")
processor = AutoProcessor.from_pretrained("THIS_FOLDER_OR_ITS_HUB_ID")
```"""
COUNTED = ("rows", "skipped", "left out")


def _known_licence(name: str) -> str:
    """By a hub id, or by the name that its download has as a folder."""
    for hub_id, licence in LICENCES.items():
        if name in (hub_id, hub_id.partition("/")[2]):
            return licence
    return "see its own page"


def _licence(weights: Weights) -> str:
    readme = weights.folder / "README.md"
    stated = re.search(r"(?m)^license: *(.+)", json_files.read_text(readme)) if readme.is_file() else None
    if stated:
        return stated[1]
    return _known_licence(weights.name)


def _flag_text(value: object) -> str:
    if isinstance(value, list):
        return " ".join(":".join(map(str, entry)) if isinstance(entry, list) else _flag_text(entry) for entry in value)
    if isinstance(value, dict):  # a source of --data
        share = value.get("share", 1)
        return _flag_text(value.get("path")) + ("" if share == 1 else f",share={share:g}")
    return str(value)


def _flag_table(model: Vlm, flags: Json) -> str:
    has_adapter = model.adapters.has_new or model.adapters.loaded
    rows: list[list[object]] = [["flag", "value"]]
    for name, value in flags.items():
        if name.startswith("lora") and not has_adapter:
            continue
        if value is not None and value is not False and name not in ("model", "geometry"):
            rows.append(["--" + name.replace("_", "-"), "" if value is True else _flag_text(value)])
    return tables.markdown(rows)


def _parts(model: Vlm, flags: Json) -> str:
    weights = model.spec.weights
    base = _flag_text(model.spec.flags.get("model", "")) if model.spec.tuned_weights else ""
    rows: list[list[object]] = [["part", "from", "licence"]]
    if base:
        rows.append(["base model", f"an earlier run on {base}", "see that model's page"])
    else:
        rows.append(["base model", weights.public_id, _licence(weights)])
    if model.fusion and model.geometry and not model.backbone.needs_depth:
        rows.append(["geometry encoder, frozen", model.geometry.weights.public_id, _licence(model.geometry.weights)])
    teacher = flags.get("geometry") or VGGT
    if flags.get("distill") is not None and teacher != "depth":
        rows.append(["teacher, in training only", teacher, _known_licence(teacher)])
    if model.spec.adapters or model.spec.fusion_file:
        earlier = _flag_text(model.spec.flags.get("data", "data that is not recorded"))
        if flags != model.spec.flags:
            rows.append(["earlier tuning", earlier, "see its publisher"])
    rows.append(["training data", _flag_text(flags.get("data", "not recorded")), "see its publisher"])
    rows.append(["training code", f"topofuse {__version__}", "MIT"])
    return (
        tables.markdown(rows) + "\nThese weights derive from all the parts above, so the terms of each apply to them."
    )


def _inputs(model: Vlm, flags: Json) -> list[str]:
    backbone = model.backbone
    clips = "as a video" if backbone.clips_as == "video" else "as a list of images"
    notes = [f"It was trained with the resize `{backbone.resize.rule}`, no image tiled, and a clip's frames {clips}."]
    if backbone.system:
        notes.append(f'Where a row had no system turn, it got "{backbone.system}"')
    if backbone.needs_depth:
        notes.append("**It needs depth:** its media must be frames of a scene folder that has depth and cameras.")
    if model.spec.geometry_control != "none" or flags.get("geometry_control") == "other":
        notes.append("**It is a control:** in training, the geometry encoder saw other scenes.")
    if model.spec.writes_map:
        notes.append("It lists the objects' places ahead of each answer.")
    return notes


def _card(model: Vlm, flags: Json, title: str, loading: list[str], notes: list[str], data: list[str]) -> str:
    header = ["---", "pipeline_tag: image-text-to-text", "tags: [topofuse]"]
    if model.spec.weights.hub_id:
        header.append(f"base_model: {model.spec.weights.hub_id}")
    blocks = [
        "\n".join([*header, "---"]),
        *([FUSED] if model.fusion else []),
        f"# {tables.markdown_text(title)}",
        "## Loading it",
        *loading,
        "## Its inputs",
        "\n".join(f"- {note}" for note in [*_inputs(model, flags), *notes]),
        "## Parts and licences",
        _parts(model, flags),
        *data,
        "## Training flags",
        _flag_table(model, flags),
    ]
    return "\n\n".join(blocks)


def _own_files(model: Vlm) -> list[str]:
    """Those that define its operator or its encoder, where that is not the shipped one."""
    names = []
    if model.operator and not model.operator.is_shipped:
        names.append(model.operator.record["file"])
    if model.fusion and model.geometry and type(model.geometry) not in BUILT_IN:
        names.append(file_name(type(model.geometry)))
    return [name or "the file with its class" for name in dict.fromkeys(names)]


def _processor_notes(differences: list[str]) -> list[str]:
    if not differences:
        return ["The processor in this folder is set to prepare an image as training did."]
    return [f"**The stock processor differs from training:** {difference}." for difference in differences]


def of_run(model: Vlm, flags: Json, counts: dict[str, dict[str, int]] | None = None) -> str:
    """For final/. `counts` has, for each source of the data, its "rows", "skipped" and "left out"."""
    loading = [WITH_TOPOFUSE]
    if own := _own_files(model):
        names = " and ".join(map(tables.markdown_text, own))
        loading.append(f"It also needs its authors' code, which is not in this folder: give {names} as `code=`.")

    # The local models that this folder names and does not hold.
    needed = []
    if not (model.decoder_trains or model.spec.tuned_weights):
        needed.append(model.spec.weights)
    if model.fusion and model.geometry and not model.backbone.needs_depth:
        needed.append(model.geometry.weights)
    for weights in needed:
        if not weights.hub_id:
            need = f"It needs the local model {tables.markdown_text(weights.name)}"
            loading.append(f"{need}. Outside its run's folder, set `{MOVED_VARIABLE}` to that model's folder.")

    notes = []
    if opens_without_topofuse(model):
        code = WITH_TRANSFORMERS if model.decoder_trains else WITH_PEFT
        if model.spec.weights.hub_id:
            code = code.replace("THE_BASE_MODEL", model.spec.weights.hub_id)
        loading += ["Or without topofuse:", code]
        notes = _processor_notes(model.backbone.stock_differences())
    elif not model.backbone.needs_depth:
        loading.append("For transformers, give the training command again with `--merge`, and hand on `merged/`.")

    data = []
    if counts:
        rows = [[source, *(counted.get(name, 0) for name in COUNTED)] for source, counted in counts.items()]
        data = ["## Training data", tables.markdown([["source", *COUNTED], *rows])]
    return _card(model, flags, f"{model.spec.weights.name}, tuned with topofuse", loading, notes, data)


def of_merged(model: Vlm, differences: list[str]) -> str:
    """For merged/. `differences` are between its stock processor and training."""
    loading = [WITH_TRANSFORMERS, "Or, with the very preprocessing of training:", WITH_TOPOFUSE]
    title = f"{model.spec.weights.name}, tuned with topofuse and merged"
    return _card(model, model.spec.flags, title, loading, _processor_notes(differences), data=[])


def of_exported(model: Vlm, code: list[str]) -> str:
    """For the merged/ of a fused model. `code` names the files of its authors' own classes, which it holds."""
    loading = ["With topofuse installed:", WITH_REMOTE_CODE]
    if code:
        names = " and ".join(f"code/{tables.markdown_text(name)}" for name in code)
        loading.append(f"`trust_remote_code` runs its authors' {names}. For `topofuse.load`, give that as `code=`.")
    else:
        loading.append("This folder's code only imports `topofuse.hf`. Import that yourself, and you need trust none.")
    loading += ["Or through topofuse itself:", WITH_TOPOFUSE]
    notes = ["The processor in this folder prepares images and text as training did. vLLM is not supported."]
    if model.spec.geometry_control != "none":
        notes.append("Here it gets zeros in place of geometry.")
    title = f"{model.spec.weights.name}, fused with topofuse and merged"
    return _card(model, model.spec.flags, title, loading, notes, data=[])
