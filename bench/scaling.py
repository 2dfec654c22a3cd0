"""Time and peak memory with ten times the scenes. The model is tiny and imports are not counted, so that neither a
large model nor the start-up can hide a cost of ours that grows too fast."""

import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch

from bench.setting import Setting, script
from bench.timing import watching
from tests import tiny
from topofuse.common.json_files import Json


def measure(command: str, flags: Json) -> Json:
    """Runs in a new process, on one thread."""
    for name in ("render_scenes", "probe", "train_dirichlet", "evaluate"):
        importlib.import_module(name)
    importlib.import_module("transformers.models.idefics3.modeling_idefics3")
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)  # for the scripts' own workers, as under plain python
    with watching(torch.device("cpu")) as watch:
        watch.time(lambda: script(command, **flags))
    return watch.summary()


def scaling(setting: Setting) -> dict[str, Json]:
    model = tiny.save_vlm("smolvlm", setting.scratch / "model")
    rows: dict[str, Json] = {}
    for size, scenes in zip(("small", "large"), setting.pick((50, 500), (50, 500), (6, 8)), strict=True):
        out = setting.scratch / size
        shared = {"model": model, "data": out / "render", "device": "cpu"}
        commands: dict[str, tuple[str, Json]] = {
            "render": ("render_scenes", {"scenes": scenes, "frames": 2, "trajectories": 1, "size": 224, "workers": 1}),
            "probe": ("probe layers", shared | {"threshold": 0.1, "basis_rank": 4}),
            "train": ("train_dirichlet", shared | {"probe": out / "probe", "steps": scenes, "eval_every": 0}),
            "evaluate": ("evaluate run", shared | {"benchmark": "synspat", "split": "all", "max_new_tokens": 3}),
        }
        for name, (command, flags) in commands.items():
            # Not a fork: this process has asked CUDA for its devices, after which Adam would fail in a forked one.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                found = fresh.submit(measure, command, flags | {"out": out / name}).result()
            rows.setdefault(f"scaling_{name}", {})[size] = found | {"scenes": scenes}
    return rows
