"""Work that is done on the host whatever the device: pixels, large folders and large files of rows."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from bench import baselines, random_models
from bench.setting import Setting, script
from bench.timing import Watch, difference, row, watching
from tests import tiny
from topofuse.backbones.base import Backbone
from topofuse.cache import feeding
from topofuse.common import files
from topofuse.common.json_files import Json
from topofuse.common.weights import Weights
from topofuse.data import conversations
from topofuse.fusion import patch_grid
from topofuse.geometry import open_encoder, stretched
from topofuse.media.images import spaced
from topofuse.model import checkpoint
from topofuse.model.inputs import Sample, about_clip
from topofuse.model.spec import Preprocessing
from topofuse.model.vlm import Vlm

CPU = torch.device("cpu")
META = torch.device("meta")


def picture(seed: int, size: tuple[int, int]) -> Image.Image:
    """Smooth patches of colour, which compress about as a photo does."""
    coarse = np.random.default_rng(seed).integers(0, 256, (24, 32, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


# --- Pixel work in the process that feeds the GPU ---


@dataclass
class Loaded:
    samples: list[Sample]


def load_clip(backbone: Backbone, frames: int, number: int) -> Loaded:
    images = [picture(number * frames + index, (640, 480)) for index in range(frames)]
    return Loaded([about_clip(backbone, images, "What is left of the sofa?")])


def stop_at_the_encoders(model: Any, device: torch.device) -> list[Tensor]:
    """From now on the tower and the geometry encoder compute nothing. Their last inputs are in the returned list."""
    inputs = [torch.empty(0)] * 2

    def tower(pixels: Tensor, **_: object) -> object:
        inputs[0] = pixels
        return SimpleNamespace(pooler_output=pixels.new_empty(len(pixels) // 4, 1))

    def encoder(images: Tensor, layers: list[int]) -> list[Tensor]:
        inputs[1] = images
        tokens = model.geometry.skip + images[0, 0].numel() // model.geometry.patch**2
        return [images.new_empty(len(images), tokens, model.geometry.width) for _ in layers]

    model.stock.to(device).model.visual.forward = tower
    model.geometry.encode = encoder
    model.geometry.device = device
    return inputs


def our_pixel_work(model: Vlm, sample: Sample) -> None:
    assert model.geometry
    model.features.vision(sample)
    model.features.geometry(sample, model.geometry, model.geometry_layers)


def plain_pixel_work(model: Vlm, sample: Sample) -> list[Tensor]:
    """What is left to do if workers only decode: hashing, the stock processor, and the geometry encoder's resize."""
    assert model.geometry
    _ = sample.pixels
    for_tower = baselines.stock_inputs(model.backbone, sample.frames, "")["pixel_values"]
    patches = patch_grid(sample.layout.grid)
    return [for_tower, stretched(sample.frames, patches, model.geometry.patch, 1.0)]


def cpu_seconds(loaded: Iterator[Loaded], work: Callable[[Sample], object]) -> Watch:
    """Of this process, for each sample: receiving it from a worker, and `work`."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as under torchrun; threads that wait for each other would count twice
    with watching(CPU) as watch:
        clock = time.process_time()
        for each in loaded:
            work(each.samples[0])
            watch.seconds.append(time.process_time() - clock)
            clock = time.process_time()
    torch.set_num_threads(threads)
    watch.seconds = watch.seconds[1:-1]  # the first starts the workers, and the last was received ahead of its turn
    return watch


def pixels(setting: Setting) -> dict[str, Json]:
    """Qwen3.5 and VGGT. The device is PyTorch's meta device, so neither side counts the copy, or what follows it."""
    folder = random_models.save_vlm("qwen35", setting.scratch / "model", False, CPU)
    spec = checkpoint.find(folder, Preprocessing(clips_as="images"))
    image_processor = spec.backbone.processor.image_processor
    image_processor.size = type(image_processor.size)(shortest_edge=200704, longest_edge=1605632)
    spec.backbone.set_resize("native")
    model = checkpoint.load(spec, CPU, "float32")
    vggt = random_models.save_vggt(setting.scratch / "vggt", False, CPU)
    model.add_encoder(open_encoder(Weights.find(vggt)), layers=[1])
    load = partial(load_clip, model.backbone, setting.pick(32, 32, 2))

    inputs = stop_at_the_encoders(model, CPU)
    (first,) = feeding.feed(model, load, [0], workers=1)
    our_pixel_work(model, first.samples[0])
    for_tower, for_encoder = plain_pixel_work(model, first.samples[0])
    error = difference(inputs, [for_tower, for_encoder / 255])

    stop_at_the_encoders(model, META)
    numbers = range(1, setting.pick(10, 10, 4))
    ours = cpu_seconds(feeding.feed(model, load, numbers, workers=1), partial(our_pixel_work, model))
    baseline = cpu_seconds(feeding.ahead(load, numbers, workers=1), partial(plain_pixel_work, model))
    return {"pixels": row(ours, baseline, error, 0)}


# --- A large folder of frames ---


def write_frames(folder: Path, count: int) -> None:
    """The four frames that are picked are the same in a folder of any size."""
    folder.mkdir()
    picked = spaced(count, 4)
    picture(4, (64, 48)).save(folder / "other.jpg")
    other = (folder / "other.jpg").read_bytes()
    (folder / "other.jpg").unlink()
    for index in range(count):
        if index in picked:
            picture(picked.index(index), (640, 480)).save(folder / f"{index}.jpg")
        else:
            (folder / f"{index}.jpg").write_bytes(other)


def folder(setting: Setting) -> dict[str, Json]:
    """All of `evaluate.py run` but its imports, with a tiny model, which hides nothing."""
    model = tiny.save_vlm("smolvlm", setting.scratch / "model")
    watches = []
    replies = []
    for count in (4, setting.pick(5000, 5000, 20)):
        with watching(CPU) as watch:
            for attempt in range(setting.pick(6, 6, 2)):
                name = f"{count}-{attempt}"  # a new folder each time, so that nothing is remembered of it
                write_frames(setting.scratch / name, count)
                questions = [{"media": name, "question": f"Is cube {n} red?", "answer": "yes"} for n in range(50)]
                data = setting.scratch / f"{name}.jsonl"
                files.write_rows(data, questions)
                out = setting.scratch / f"{name}-out"
                flags = {"model": model, "benchmark": "custom", "data": data, "frames": 4, "device": "cpu", "out": out}
                watch.time(partial(script, "evaluate run", max_new_tokens=3, **flags))
        del watch.seconds[0]
        watches.append(watch)
        replies.append([each["prediction"] for each in files.read_log(out / "predictions.jsonl")])
    small, large = watches
    return {"large_folder": row(large, small, float(replies[0] != replies[1]), 0)}


# --- A large file of rows ---

JSON_LOAD = """
import json, sys, time, psutil
start = time.perf_counter()
rows = json.load(open(sys.argv[1]))
print(len(rows), time.perf_counter() - start, psutil.Process().memory_info().rss / 1e9)
"""


def write_mix(path: Path, count: int) -> None:
    """Rows with the keys and about the length of SPAR's, on three images each."""
    question = "<image>\n" * 3 + "From the first view, how far is the object in the red box from the door, in metres? "
    with path.open("w") as file:
        for number in range(count):
            record = {
                "id": f"scene{number // 400:04}_{number}",
                "conversations": [
                    {"from": "human", "value": question + "Judge by the centre of each. Give one number. " * 3},
                    {"from": "gpt", "value": f"The distance between them is about {number % 97 / 10} metres."},
                ],
                "images": [f"spar/scannet/images/image_color/{number // 100**place % 100}.jpg" for place in range(3)],
                "question_type": "distance_prediction_oo_mv",
            }
            file.write(("," if number else "[") + json.dumps(record))
        file.write("]")


def rows(setting: Setting) -> dict[str, Json]:
    """A whole run of one step, with a tiny model. So loading and saving its weights count against us."""
    images = setting.scratch / "spar/scannet/images/image_color"
    images.mkdir(parents=True)
    for index in range(100):
        picture(index, (64, 48)).save(images / f"{index}.jpg")
    model = tiny.save_vlm("smolvlm", setting.scratch / "model")
    flags = {"model": model, "geometry": "none", "steps": 1, "batch_size": 1, "device": "cpu"}
    for count in (10, setting.pick(590_000, 590_000, 200)):  # the first run does the imports
        data = setting.scratch / f"{count}.json"
        write_mix(data, count)
        with watching(CPU) as ours:
            ours.time(partial(script, "train_fusion", data=data, out=setting.scratch / f"run-{count}", **flags))

    baseline = Watch()  # in a bare Python, whose garbage collector has less to look at
    for _ in range(3):
        printed = subprocess.check_output([sys.executable, "-c", JSON_LOAD, data], text=True)
        loaded, seconds, baseline.peak_gb = map(float, printed.split())
        baseline.seconds.append(seconds)
    ours_read = conversations.read([conversations.Part(data, setting.scratch, Fraction(1))], seed=0)
    return {"large_file": row(ours, baseline, abs(loaded - len(ours_read)), 0, file_mb=data.stat().st_size / 1e6)}
