"""The trainers themselves, timed from their logs, beside a plain loop over the same samples.

Dropout is off, so that the loss and gradient norm of each step can be compared. Both sides prepare their inputs
in loader workers.
"""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

import train_dirichlet
import train_fusion
from bench import baselines
from bench.setting import Setting, script, words
from bench.timing import Watch, difference, now, row, watching
from topofuse import cli
from topofuse.common import files
from topofuse.common.json_files import Json
from topofuse.model import checkpoint
from topofuse.model.inputs import Sample
from topofuse.model.vlm import Vlm
from topofuse.topology import pooling
from topofuse.training.optimizer import Optimizer, Schedule, learning_rate
from topofuse.training.run import Run

PACK = 5


def timed_run(setting: Setting, trainer: str, name: str, **flags: object) -> tuple[Watch, list[Json]]:
    """Seconds per question in each step, and the log."""
    with watching(setting.device) as watch:
        script(trainer, out=setting.scratch / name, **flags)
    log = files.read_log(setting.scratch / name / "metrics.jsonl")
    watch.seconds = [step["tokens"] / step["tokens_per_second"] / len(step["samples"]) for step in log]
    return watch, log


def settled(watch: Watch) -> Watch:
    """Without the first step, which starts the loader and warms the device."""
    return replace(watch, seconds=watch.seconds[1:])


def on_average(watch: Watch) -> Watch:
    """For an epoch in which some steps are slow by design, and a median would hide them."""
    return replace(watch, seconds=[statistics.mean(watch.seconds)])


def plain_model(setting: Setting, run: Run, make_trainable: Callable[[Vlm], None]) -> tuple[Vlm, Optimizer]:
    """The run's model as it starts, with transformers' own layers."""
    model = checkpoint.load(run.spec, setting.device, setting.dtype)
    torch.manual_seed(run.args.seed)
    make_trainable(model)
    baselines.restore_stock_layers(model)
    asked = run.args.activation_checkpointing
    checkpointing = setting.device.type == "cuda" if asked is None else asked  # of all rows or of none
    return model, Optimizer(model.start_training(checkpointing), run.args.weight_decay)


def plain_run(setting: Setting, trainer: ModuleType, flags: Json, log: Sequence[Json]) -> tuple[Watch, float]:
    """The steps of `log` again. Returns seconds per question, and how far the losses and gradient norms are off."""
    args = trainer.parse_args(words(out="unused", **flags))
    run, make_trainable, _ = trainer.set_up(args)
    rows = {row.id: row for row in run.data.rows}
    layers = getattr(args, "loss_layers", [])

    def prepare(logged: Json) -> list[tuple[Sample, Any]]:
        batch = []
        for name in logged["samples"]:
            sample = run.load(rows[name])
            inputs = baselines.stock_inputs(model.backbone, sample.frames, rows[name].question.text)
            sample.frames = baselines.for_encoder(model, sample.frames)
            batch.append((sample, baselines.with_answer(inputs, sample)))
        return batch

    def step(batch: list[tuple[Sample, Any]], number: int) -> list[float]:
        tokens = sum(int(sample.answer.sum()) for sample, _ in batch)
        scenes = sum(pooling.ratio_count(sample) for sample, _ in batch)
        total = torch.zeros((), device=model.device)
        for sample, inputs in batch:
            cross_entropy, ratio = baselines.losses(model, sample, inputs, layers)
            loss = cross_entropy / tokens + (0 if ratio is None else args.lambda_dir * ratio / scenes)
            optimizer.backward(loss, True)
            total += loss.detach()
        return [optimizer.step(learning_rate(number, cli.fill(Schedule, args))), float(total)]

    found = []
    with watching(setting.device) as watch:
        model, optimizer = plain_model(setting, run, make_trainable)
        clock = now()
        batches = DataLoader(cast(Dataset, log), None, collate_fn=cast(Any, prepare), num_workers=args.workers)
        for number, batch in enumerate(tqdm(batches, "baseline", unit="step"), 1):
            found += step(batch, number)
            watch.seconds.append((now() - clock) / len(batch))
            clock = now()
    return watch, difference([logged[key] for logged in log for key in ("grad_norm", "loss")], found)


def cache_facts(cold: Watch, cache: Path, clips: int) -> Json:
    """The cold figure is a mean, since only the first question of a clip is slow."""
    size = sum(path.stat().st_size for path in cache.rglob("*.safetensors"))
    return {"cold_mean": statistics.mean(settled(cold).seconds), "cache_mb_per_clip": size / clips / 1e6}


def common_flags(setting: Setting, model: str, data: Path) -> Json:
    return {"model": model, "data": data, "device": setting.device.type, "dtype": setting.dtype, "lora_dropout": 0}


def dirichlet_flags(setting: Setting, data: Path) -> Json:
    flags = common_flags(setting, setting.model("qwen25-7B"), data) | {"no_basis": True, "eval_every": 0}
    flags["no_activation_checkpointing"] = True  # as in the baseline
    return flags | {"lora_layers": setting.pick("13-21", "13-21", "2-4"), "threshold": setting.pick(0.15, 0.3, 0.05)}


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
        watch, error = plain_run(setting, train_dirichlet, flags, log[:compared])
        if name == "dirichlet":  # the plain loop has no packs, so it is timed once for both rows
            baseline = settled(watch)
        rows[name] = row(settled(warm), baseline, error, setting.tolerance, **cache_facts(cold, cache, clips))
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


def fusion_flags(setting: Setting, clips: int, questions: int) -> Json:
    """One epoch. The whole decoder trains, one sample a step."""
    data = setting.scenes(clips, setting.pick(4, 8, 2), questions)
    flags = common_flags(setting, setting.model("qwen25-3B"), data) | {"geometry": setting.geometry()}
    flags |= {"batch_size": 1, "steps": clips * questions, "no_activation_checkpointing": True}
    flags |= {"merger_width": setting.pick(4096, 4096, 16), "resize": setting.pick("native", "crop:518", "crop:140")}
    del flags["lora_dropout"]
    flags["cache_dir"] = setting.scratch / "cache"
    flags["lr"] = 1e-7  # at the recipe's rate, Adam would magnify rounding until the two sides took different paths
    return flags


def fusion(setting: Setting) -> dict[str, Json]:
    """One question a clip: from an empty cache, which the run fills, and then from the full one."""
    clips = setting.pick(8, 16, 3)
    flags = fusion_flags(setting, clips, questions=1)
    cold, log = timed_run(setting, "train_fusion", "cold", **flags)
    baseline, cold_error = plain_run(setting, train_fusion, flags, log)
    warm, warm_log = timed_run(setting, "train_fusion", "warm", **flags)
    warm_error = cold_error + difference(*([step["loss"] for step in each] for each in (warm_log, log)))
    facts = cache_facts(cold, flags["cache_dir"], clips)
    return {
        "fusion": row(settled(warm), settled(baseline), warm_error, setting.tolerance, **facts),
        "first_epoch": row(settled(cold), settled(baseline), cold_error, setting.tolerance),
    }


def ten_questions(setting: Setting) -> dict[str, Json]:
    """Ours counts every step, the first too. The plain loop's all cost the same, so it runs only the first few."""
    flags = fusion_flags(setting, setting.pick(2, 8, 1), questions=10)
    cold, log = timed_run(setting, "train_fusion", "cold", **flags)
    baseline, error = plain_run(setting, train_fusion, flags, log[: setting.pick(5, 16, 3)])
    return {"ten_questions": row(on_average(cold), settled(baseline), error, setting.tolerance)}


def long_sample(setting: Setting) -> dict[str, Json]:
    """LoRA on Qwen3.5, on 32 frames that are met once. Both sides need activation checkpointing."""
    clips = setting.pick(2, 5, 2)
    data = setting.scenes(clips, setting.pick(2, 32, 2), 1)
    flags = common_flags(setting, setting.model("qwen35"), data) | {"geometry": "none", "lora": True, "lr": 1e-7}
    flags |= {"batch_size": 1, "steps": clips, "activation_checkpointing": True}
    flags["resize"] = setting.pick("crop:140", "crop:518", "crop:140")
    ours, log = timed_run(setting, "train_fusion", "run", **flags)
    baseline, error = plain_run(setting, train_fusion, flags, log)
    return {"long_sample": row(settled(ours), settled(baseline), error, setting.tolerance)}
