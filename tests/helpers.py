"""Ways to run the scripts and to look at what they leave."""

import importlib
import json
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from topofuse.cache.store import TensorCache
from topofuse.common import files, outputs
from topofuse.common.weights import Weights, locations
from topofuse.geometry import open_encoder
from topofuse.model import checkpoint
from topofuse.model.decoding import generate
from topofuse.model.inputs import about_clip
from topofuse.model.spec import Preprocessing
from train_fusion import LayeredFusion

ROOT = Path(__file__).parent.parent
CPU = torch.device("cpu")
# Where the scripts run, unless a test says. `make gpu-check` sets the variable to cuda.
WHERE = (
    {"device": "cuda", "dtype": "float32"} if os.environ.get("TOPOFUSE_TEST_DEVICE") == "cuda" else {"device": "cpu"}
)


def arguments(command, flags):
    name, *words = command.split()
    if name not in ("render_scenes", "import_scans") and words[:1] not in (["compare"], ["score"]):
        flags = WHERE | flags
    for flag, value in flags.items():
        if value is not None and value is not False:
            words.append("--" + flag.replace("_", "-"))
            words += [] if value is True else map(str, value) if isinstance(value, list) else [str(value)]
    return name, words


def script(command, **flags):
    """Run a script in this process: script("probe layers", basis_rank=9, ...). Returns its --out."""
    name, words = arguments(command, flags)
    with outputs.HELD:
        importlib.import_module(name).main(words)
    return flags.get("out")


def copy_of(source, path, monkeypatch):
    """Save a script, so that `script` runs it under the file's name until the test ends."""
    path.write_text(source)
    module = types.ModuleType(path.stem)
    module.__file__ = str(path)
    monkeypatch.setitem(sys.modules, path.stem, module)
    exec(compile(source, path, "exec"), vars(module))


def launcher(ranks=None):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return [sys.executable, *(torchrun if ranks else [])]


def python(*words, ranks=None, check=True, cwd=None):
    path = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [*launcher(ranks), *map(str, words)],
        capture_output=True, text=True, cwd=cwd, env=os.environ | {"PYTHONPATH": path},
    )  # fmt: skip
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def in_new_process(commands, ranks=None, check=True):
    """Run [(command, flags), ...] one after another in one new process, or one torchrun job."""
    return python(
        ROOT / "tests/run_scripts.py", json.dumps([arguments(*pair) for pair in commands]), ranks=ranks, check=check
    )


def load(folder, resize=None, dtype="float32", cache_dir=None, clips_as=None):
    return checkpoint.load(checkpoint.find(folder, Preprocessing(resize, clips_as)), CPU, dtype, TensorCache(cache_dir))


def save(model, run):
    """Save a model as a finished run, whose manifest says where its base and its encoder are. Returns final/."""
    checkpoint.save(model, run / "final", {})
    parts = [model.spec.weights, *([model.geometry.weights] if model.geometry else [])]
    files.write_json(run / "run.json", {"format": files.FORMAT, "weights": locations(parts, run)})
    return run / "final"


def fuse(model, geometry, pairs=((1, 0), (2, 1), (3, 2)), trained=True, norm="rms"):
    torch.manual_seed(0)
    model.backbone.clips_as = "images"
    encoder = open_encoder(Weights.find(geometry))
    fusion = model.add_fusion(encoder, LayeredFusion(encoder.width, model.backbone.width, pairs, width=16, norm=norm))
    for parameter in fusion.parameters() if trained else []:
        torch.nn.init.normal_(parameter, std=0.3)
    return model


def noise(count, size=(96, 64), seed=0):
    rng = np.random.default_rng(seed)
    return [Image.fromarray(rng.integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)) for _ in range(count)]


def example(model, frames=2, question="Is the red cube behind the blue sphere?", answer="the cyan cube", **options):
    return about_clip(model.backbone, noise(frames, **options), question, answer)


@torch.no_grad()
def logits(model, *samples):
    return model.eval()(model.collate(samples or [example(model)]))[0]


def reply(model, sample=None, tokens=5):
    return generate(model, [sample or example(model, answer=None)], tokens)[0]


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


PACE = ("tokens_per_second", "memory_gib", "seconds_left")


def log(run):
    return [{key: value for key, value in row.items() if key not in PACE} for row in rows(run / "metrics.jsonl")]


def first_gradient(run):
    """After one step Adam's first moment is a tenth of the clipped gradient; the logged norm undoes the clipping."""
    states = [torch.load(path)["adam"] for path in sorted(run.glob("checkpoints/*/optimizer/*.pt"))]
    groups = range(len(states[0]["param_groups"]))
    moments = [
        s["state"][i]["exp_avg"].flatten() for g in groups for s in states for i in s["param_groups"][g]["params"]
    ]
    return 10 * torch.cat(moments) * max(1, log(run)[0]["grad_norm"])


def write_rows(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def subset(data, out, count):
    """A copy of a data folder with only its first training questions."""
    shutil.copytree(data, out)
    write_rows(out / "train.jsonl", rows(data / "train.jsonl")[:count])
    return out


def tensors(run):
    paths = sorted([*run.glob("final/*.safetensors"), *run.glob(f"final/{checkpoint.PART}/*.safetensors")])
    assert paths
    return {f"{path.name}/{key}": value for path in paths for key, value in load_file(path).items()}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def conversation(*said, **keys):
    return {"conversations": [{"from": ("human", "gpt")[i % 2], "value": text} for i, text in enumerate(said)], **keys}


def write_video(path, count, rate=3, codec="libx264", picture=None, rotation=0):
    """Frame i is grey at level 8 i, unless there is a picture."""
    av = pytest.importorskip("av")
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate, width=64, height=48, pix_fmt="yuv420p")
        if rotation:
            stream.set_display_rotation(rotation)
        for index in range(count):
            pixels = np.full((48, 64, 3), 8 * index, np.uint8) if picture is None else picture
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    return path
