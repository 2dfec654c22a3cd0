"""The trainers themselves, timed from their logs, beside a plain loop over the same samples.

Dropout is off, so that the loss and gradient norm of each step can be compared. The loop gets its inputs ready-made.
"""

import argparse
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm

import train_dirichlet
import train_fusion
from bench import baselines
from bench.setting import Setting, script, words
from bench.timing import Watch, difference, row, watching
from topofuse import cli
from topofuse.backbones.base import Backbone
from topofuse.common import files
from topofuse.common.json_files import Json
from topofuse.data.scenes import Question, read_questions
from topofuse.model import checkpoint
from topofuse.model.inputs import Sample, about_clip
from topofuse.model.preprocessing import Preprocessing
from topofuse.model.spec import ModelSpec
from topofuse.model.vlm import Vlm
from topofuse.runs.optimizer import Optimizer, Schedule, learning_rate
from topofuse.topology import pooling

PACK = 5


def timed_run(setting: Setting, trainer: str, name: str, **flags: object) -> tuple[Watch, list[Json]]:
    """Seconds per question, and the log. The first step is left out: it starts the loader and warms the device."""
    with watching(setting.device) as watch:
        script(trainer, out=setting.scratch / name, **flags)
    log = files.read_log(setting.scratch / name / "metrics.jsonl")
    watch.seconds = [step["tokens"] / step["tokens_per_second"] / len(step["samples"]) for step in log[1:]]
    return watch, log


def plain_run(
    setting: Setting, build: Callable[[], Vlm], load: Callable[..., Sample], data: Path,
    args: argparse.Namespace, log: Sequence[Json],
) -> tuple[Watch, float]:  # fmt: skip
    """The steps of `log` again. Returns seconds per question, and how far the losses and gradient norms are off."""
    questions, layers = {q.id: q for q in read_questions(data, "train")}, getattr(args, "loss_layers", [])

    def step(batch: list[tuple[Sample, object]], number: int) -> list[float]:
        tokens, scenes = sum(int(s.answer.sum()) for s, _ in batch), sum(pooling.ratio_count(s) for s, _ in batch)
        total = torch.zeros((), device=model.device)
        for sample, inputs in batch:
            cross_entropy, ratio = baselines.losses(model, sample, inputs, layers)
            loss = cross_entropy / tokens + (0 if ratio is None else args.lambda_dir * ratio / scenes)
            optimizer.backward(loss, True)
            total += loss.detach()
        return [optimizer.step(learning_rate(number, cli.fill(Schedule, args))), float(total)]

    with watching(setting.device) as watch:
        model, found = build(), []
        optimizer = Optimizer(model.start_training(False), args.weight_decay)
        for logged in tqdm(log, "baseline", unit="step"):
            batch = []
            for question in (questions[name] for name in logged["samples"]):
                sample = load(model.backbone, args, question)
                inputs = baselines.stock_inputs(model.backbone, sample.frames, question.text)
                batch.append((sample, baselines.with_answer(inputs, sample)))
            found += watch.time(lambda: step(batch, logged["step"]), len(batch))  # noqa: B023
    del watch.seconds[0]
    return watch, difference([logged[key] for logged in log for key in ("grad_norm", "loss")], found)


def cache_facts(cold: Watch, cache: Path, clips: int) -> Json:
    """The cold figure is a mean, since only the first question of a clip is slow."""
    size = sum(path.stat().st_size for path in cache.rglob("*.safetensors"))
    return {"cold_mean": statistics.mean(cold.seconds), "cache_mb_per_clip": size / clips / 1e6}


def common_flags(setting: Setting, model: str, data: Path) -> Json:
    return {"model": model, "data": data, "device": setting.device.type, "dtype": setting.dtype, "lora_dropout": 0}


def dirichlet_flags(setting: Setting, data: Path) -> Json:
    flags = common_flags(setting, setting.model("qwen25-7B"), data) | {"no_basis": True, "eval_every": 0}
    flags["no_activation_checkpointing"] = True  # as in the baseline
    return flags | {"lora_layers": setting.pick("13-21", "13-21", "2-4"), "threshold": setting.pick(0.15, 0.3, 0.05)}


def with_adapters(setting: Setting, spec: ModelSpec, args: argparse.Namespace) -> Vlm:
    model = checkpoint.load(spec, setting.device, setting.dtype)
    torch.manual_seed(args.seed)
    model.add_lora(args.lora_layers, args.lora_rank, args.lora_alpha, 0)
    return model


def dirichlet(setting: Setting) -> dict[str, Json]:
    clips, rows = setting.pick(4, 24, 2), {}
    data = setting.scenes(clips, setting.pick(4, 16, 2), PACK)
    shared = dirichlet_flags(setting, data)
    for name, size, compared in (("dirichlet", setting.pick(1, 4, 2), setting.pick(5, 10, 3)), ("packed", PACK, 1)):
        cache = setting.scratch / f"{name}-cache"
        flags = shared | {"batch_size": size, "steps": clips * PACK // size, "cache_dir": cache}
        flags |= {"pack": True} if name == "packed" else {}
        cold, _ = timed_run(setting, "train_dirichlet", f"{name}-cold", **flags)
        warm, log = timed_run(setting, "train_dirichlet", f"{name}-warm", **flags)
        args = train_dirichlet.parse_args(words(out="unused", **flags))

        build = partial(with_adapters, setting, train_dirichlet.settle_flags(args), args)
        watch, error = plain_run(setting, build, train_dirichlet.load_sample, data, args, log[:compared])
        if name == "dirichlet":  # the plain loop has no packs, so it is timed once for both rows
            baseline = watch
        rows[name] = row(warm, baseline, error, setting.tolerance, **cache_facts(cold, cache, clips))
    return rows


def paper_run(setting: Setting) -> dict[str, Json]:
    """The topology paper's 2,000 samples, packed, from an empty cache: loading and saving included."""
    scenes = setting.pick(1, 100, 1)
    flags = dirichlet_flags(setting, setting.scenes(scenes, setting.pick(2, 16, 2), PACK, trajectories=4))
    flags |= {"pack": True, "batch_size": PACK, "steps": 4 * scenes, "lora_dropout": 0.05}
    flags |= {"cache_dir": setting.scratch / "cache", "workers": setting.pick(0, 12, 0), "out": setting.scratch / "run"}
    with watching(setting.device) as watch:
        watch.time(lambda: script("train_dirichlet", **flags))
    return {"paper_run": {"ours": watch.summary()}}


def fusion(setting: Setting) -> dict[str, Json]:
    """The whole decoder trains, one sample a step."""
    clips, cache = setting.pick(6, 16, 3), setting.scratch / "cache"
    data = setting.scenes(clips, setting.pick(4, 8, 2), 1)
    flags = common_flags(setting, setting.model("qwen25-3B"), data) | {"geometry": setting.geometry()}
    flags |= {"batch_size": 1, "steps": clips, "cache_dir": cache, "no_activation_checkpointing": True}
    flags |= {"merger_width": setting.pick(4096, 4096, 16), "resize": setting.pick("native", "crop:518", "crop:140")}
    flags["lr"] = 1e-7  # at the recipe's rate, Adam would magnify rounding until the two sides took different paths
    cold, _ = timed_run(setting, "train_fusion", "cold", **flags)
    warm, log = timed_run(setting, "train_fusion", "warm", **flags)
    args = train_fusion.parse_args(words(out="unused", **flags))

    def build() -> Vlm:
        spec = checkpoint.find(args.model, Preprocessing(args.resize, "images"))
        model = checkpoint.load(spec, setting.device, setting.dtype)
        plan = train_fusion.plan_fusion(args, spec)
        assert plan is not None
        torch.manual_seed(args.seed)
        model.unfreeze_decoder()
        model.add_fusion(*plan)
        return model

    def load(backbone: Backbone, _: argparse.Namespace, question: Question) -> Sample:
        return about_clip(backbone, question.clip.frames(None), question.text, question.answer)

    baseline, error = plain_run(setting, build, load, data, args, log[: setting.pick(4, 16, 3)])
    return {"fusion": row(warm, baseline, error, setting.tolerance, **cache_facts(cold, cache, clips))}
