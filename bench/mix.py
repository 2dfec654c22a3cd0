"""The main job: one cold epoch of fusion on Qwen3.5, on a miniature of SpatialStack's mix. The weights are random."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

import train_fusion
from bench import baselines, random_models
from bench.setting import Setting, words
from bench.timing import Watch, difference, now, row, watching
from bench.training import on_average, plain_model, timed_run
from topofuse import cli
from topofuse.common.json_files import Json
from topofuse.model.inputs import Sample
from topofuse.model.vlm import Vlm
from topofuse.training.optimizer import Schedule, learning_rate


class Kind(NamedTuple):
    rows: int  # in the real mix, by its published counts
    frames: int
    rows_per_clip: int


MIX = [
    Kind(45_157, 1, 1),  # SPAR, whose marks make each row's pixels its own
    Kind(14_966, 2, 1),
    Kind(53_680, 3, 1),
    Kind(16_190, 32, 1),
    Kind(10_573, 32, 5),  # SPAR without marks
    Kind(38_250, 8, 1),  # LLaVA-Hound
    Kind(32_976, 8, 27),  # VLM-3R and VSI-590K
]


def write_rows(folder: Path, kinds: Sequence[Kind], rows: int, size: tuple[int, int]) -> Path:
    """So many conversations, with each kind's share, about frames of coarse noise."""
    rng = np.random.default_rng(0)
    ends = np.cumsum([0, *(kind.rows for kind in kinds)])
    counts = np.diff((rows * ends / ends[-1]).round().astype(int))

    folder.mkdir()
    lines: list[str] = []
    for number, (kind, count) in enumerate(zip(kinds, counts, strict=True)):
        for index in range(count):
            names = [f"{number}-{index // kind.rows_per_clip}-{frame}.jpg" for frame in range(kind.frames)]
            for name in names if index % kind.rows_per_clip == 0 else []:
                Image.fromarray(rng.integers(0, 256, (12, 16, 3), np.uint8)).resize(size).save(folder / name)
            question = f"How far is the chair {len(lines)} from the door?"
            turns = [{"from": "human", "value": question}, {"from": "gpt", "value": f"{rng.uniform(0, 9):.1f}"}]
            lines.append(json.dumps({"images": names, "conversations": turns}) + "\n")
    (folder / "rows.jsonl").write_text("".join(lines))
    return folder / "rows.jsonl"


def training_flags(setting: Setting, data: Path, batch_size: int) -> Json:
    """The whole decoder trains, for one epoch. On a CPU it is narrow, the encoders are toys, and frames are small."""
    if setting.name == "cpu":
        model = str(random_models.small_qwen35(setting.scratch / "model"))
        geometry = random_models.save_vggt(setting.scratch / "vggt", False, setting.device)
    else:
        model = setting.model("qwen35")
        geometry = setting.geometry()
    flags: Json = {"model": model, "geometry": geometry, "data": data, "batch_size": batch_size, "epochs": 1}
    flags |= {"device": setting.device.type, "dtype": setting.dtype, "merger_width": setting.pick(1024, 4096, 16)}
    flags["resize"] = setting.pick("crop:140", "crop:518", "crop:70")
    flags["workers"] = setting.pick(1, 8, 0)
    flags["lr"] = 1e-7  # at the recipe's rate, Adam would magnify rounding until the two sides took different paths
    if setting.name != "gpu":
        flags["pairs"] = ["1:0", "2:1", "3:2"]
    return flags


def summed_loss(model: Vlm, rows: Sequence[tuple[Sample, Any]]) -> Tensor:
    """The answers' cross-entropy by the stock model, for one batch that is padded on the right."""
    inputs = {}
    for name in rows[0][1]:
        parts = [each[name] for _, each in rows]
        by_token = name in ("input_ids", "attention_mask", "mm_token_type_ids")
        joined = pad_sequence([part[0] for part in parts], batch_first=True) if by_token else torch.cat(parts)
        inputs[name] = joined.to(model.device)
    answer = pad_sequence([sample.answer for sample, _ in rows], batch_first=True).to(model.device)

    with baselines.fused(model, [sample.frames for sample, _ in rows], inputs["input_ids"]):
        hidden = model.stock.model(**inputs, use_cache=False).last_hidden_state
    logits = model.stock.lm_head(hidden[:, :-1][answer[:, 1:]])
    return F.cross_entropy(logits.float(), inputs["input_ids"][answer], reduction="sum")


def plain_epoch(setting: Setting, flags: Json, log: Sequence[Json], micro_batch: int) -> tuple[Watch, float]:
    """The steps of `log` again, each sorted by length. Returns seconds per row, and how far its figures are off."""
    args = train_fusion.parse_args(words(out="unused", **flags))
    run, make_trainable, _ = train_fusion.set_up(args)
    by_id = {row.id: row for row in run.data.rows}

    def prepare(logged: Json) -> list[tuple[Sample, Any]]:
        rows = []
        for name in logged["samples"]:
            sample = run.load(by_id[name])
            question = json.loads(str(by_id[name].content))["conversations"][0]["value"]
            inputs = baselines.stock_inputs(model.backbone, sample.frames, question)
            sample.frames = baselines.for_encoder(model, sample.frames)
            rows.append((sample, baselines.with_answer(inputs, sample)))
        return sorted(rows, key=lambda each: -len(each[0].ids))

    found = []
    with watching(setting.device) as watch:
        model, optimizer = plain_model(setting, run, make_trainable)
        clock = now()
        steps = DataLoader(cast(Dataset, log), None, collate_fn=cast(Any, prepare), num_workers=args.workers)
        for number, rows in enumerate(tqdm(steps, f"baseline, {micro_batch} at a time", unit="step"), 1):
            tokens = sum(int(sample.answer.sum()) for sample, _ in rows)
            total = torch.zeros((), device=model.device)
            for start in range(0, len(rows), micro_batch):
                loss = summed_loss(model, rows[start : start + micro_batch]) / tokens
                optimizer.backward(loss, True)
                total += loss.detach()
            found += [optimizer.step(learning_rate(number, cli.fill(Schedule, args))), float(total)]
            watch.seconds.append((now() - clock) / len(rows))
            clock = now()
    return on_average(watch), difference([logged[key] for logged in log for key in ("grad_norm", "loss")], found)


def mix(setting: Setting) -> dict[str, Json]:
    """With 192 rows, the miniature is the least in which a video has its 27 questions. Every step counts."""
    size = setting.pick((160, 120), (640, 480), (80, 60))
    data = write_rows(setting.scratch / "data", MIX, setting.pick(192, 192, 8), size)
    flags = training_flags(setting, data, batch_size=setting.pick(64, 64, 4))
    if setting.name == "gpu":  # one card does not hold the whole decoder's optimiser beside 32 frames
        flags |= {"lora": True, "lora_dropout": 0}

    ours, log = timed_run(setting, "train_fusion", "unpacked", **flags)
    plain = {size: plain_epoch(setting, flags, log, size) for size in setting.pick((1, 2, 4), (1, 2), (2,))}
    best = min(plain, key=lambda size: plain[size][0].seconds)
    rows = {"mix": row(on_average(ours), *plain[best], setting.tolerance, baseline_micro_batch=best)}

    ours, log = timed_run(setting, "train_fusion", "packed", pack=True, **flags)
    baseline, error = plain_epoch(setting, flags, log, best)
    return rows | {"mix_packed": row(on_average(ours), baseline, error, setting.tolerance, baseline_micro_batch=best)}


def packed_qwen35(setting: Setting) -> dict[str, Json]:
    """Both sides are ours, and each step holds all the rows, so that the two can be compared."""
    size = setting.pick((640, 480), (640, 480), (80, 60))
    rows = setting.pick(16, 32, 8)
    data = write_rows(setting.scratch / "data", [Kind(1, setting.pick(8, 8, 2), 8)], rows, size)
    flags = training_flags(setting, data, batch_size=rows) | {"epochs": 2, "lora": True, "lora_dropout": 0}
    flags["resize"] = setting.pick("crop:280", "crop:518", "crop:70")

    watches = []
    logs = []
    for name, packing in (("packed", {"pack": True}), ("unpacked", {})):
        watch, log = timed_run(setting, "train_fusion", name, **flags, **packing)
        watches.append(on_average(watch))
        logs.append([step[key] for step in log for key in ("grad_norm", "loss")])
    return {"packed_qwen35": row(watches[0], watches[1], difference(*logs), setting.tolerance)}
