"""18 questions about a clip: each alone through the stock `generate`, and all behind one prefix as evaluate.py does."""

import argparse
from functools import partial

import torch
from tqdm import tqdm

import evaluate
from bench import baselines
from bench.setting import Setting
from bench.timing import difference, row, watching
from topofuse import benchmarks
from topofuse.cache.feeding import Preparer
from topofuse.cache.store import TensorCache
from topofuse.common.json_files import Json
from topofuse.common.weights import Weights
from topofuse.geometry import open_encoder, three_depths
from topofuse.model import checkpoint, decoding
from topofuse.model.spec import Preprocessing
from train_fusion import LayeredFusion

QUESTIONS = 18
TOKENS = 3


def evaluation(setting: Setting) -> dict[str, Json]:
    data = setting.scenes(1, setting.pick(4, 32, 2), QUESTIONS)
    items = benchmarks.read(benchmarks.BENCHMARKS["synspat"], data, "train")
    spec = checkpoint.find(setting.model("qwen35"), Preprocessing(clips_as="images"))
    model = checkpoint.load(spec, setting.device, setting.dtype, TensorCache(memory_bytes=0))
    backbone = spec.backbone
    if setting.name != "cpu":
        encoder = open_encoder(Weights.find(setting.geometry()))
        pairs = [(layer, index) for index, layer in enumerate(three_depths(encoder.depth))]
        fusion = LayeredFusion(encoder.width, backbone.width, pairs, width=setting.pick(0, 4096, 16), norm="rms")
        for parameter in model.add_fusion(encoder, fusion).parameters():
            torch.nn.init.normal_(parameter, std=0.02)

    calls = baselines.never_stopping(model)

    # Reading and resizing the frames is left out on both sides, since both can do it in loader workers.
    flags = argparse.Namespace(blind=False, frames=None, out=setting.scratch / "evaluation")
    ready = evaluate.prepare(backbone, flags, None, {items[0].media: "clip"}, items)
    prompts = ready.samples
    Preparer(model)(prompts)
    frames = baselines.for_encoder(model, prompts[0].frames)
    with watching(setting.device) as ours:
        for _ in range(setting.pick(4, 6, 2)):
            calls.clear()
            replies = ours.time(partial(decoding.generate_shared, model, prompts, TOKENS), QUESTIONS)
    first_logits = torch.cat(calls[::TOKENS])  # (questions, V), in the order of their batches
    order = [index for batch in decoding.question_batches(prompts) for index in batch]

    calls.clear()
    baselines.restore_stock_layers(model)
    with watching(setting.device) as baseline:
        expected = []
        for item in tqdm(items, "baseline", unit="question"):
            inputs = baselines.stock_inputs(backbone, frames, item.prompt)
            expected.append(baseline.time(partial(baselines.reply, model, frames, inputs, TOKENS)))
    del ours.seconds[0], baseline.seconds[0]

    # In bf16, random weights put their best tokens within rounding of each other, so only the logits can be compared.
    if setting.dtype == "float32" and replies != expected:
        raise AssertionError("the replies differ")
    error = difference(list(first_logits), list(torch.cat(calls[::TOKENS])[order]))
    return {"evaluation": row(ours, baseline, error, setting.tolerance)}
