"""Two epochs of plain LoRA: `train_fusion.py --pack` beside TRL's SFTTrainer, each as a whole command.

Both start from the same adapters and take the same batches, so every step's loss and gradient norm can be compared.
"""

from pathlib import Path

from bench.peers import commands, environments, shared
from bench.setting import Setting, words
from bench.timing import Watch, difference, row
from topofuse.common import files, json_files
from topofuse.common.json_files import Json
from topofuse.data.scenes import read_questions

VERSION = "1.20.0"
REQUIREMENTS = [f"trl=={VERSION}", "num2words"]
CLIPS = 4
QUESTIONS = 5  # of a clip, and in a global batch
EPOCHS = 2
MICRO_BATCHES = (1,)  # the peer runs once with each, and its fastest run counts
RECIPE = {"lora_rank": 16, "lora_alpha": 32, "lr": 1e-5, "weight_decay": 0.01, "seed": 0, "workers": 2}


def _our_run(folder: Path, model: Path, data: Path, steps: int) -> tuple[Watch, list[Json]]:
    """The time, and the log of each step."""
    command = commands.ours(
        "train_fusion.py",
        model=model,
        data=data,
        geometry="none",
        lora=True,
        lora_dropout=0,
        pack=True,
        batch_size=QUESTIONS,
        steps=steps,
        schedule="constant",
        warmup=0,
        no_activation_checkpointing=True,
        cache_dir="cache",
        out="run",
        **RECIPE,
    )
    watch = commands.run(command, folder)
    return watch, files.read_log(folder / "run/metrics.jsonl")


def _their_run(
    folder: Path, python: Path, model: Path, questions: Path, batch: int, micro_batch: int
) -> tuple[Watch, list[Json]]:
    """The time, and the log of each step."""
    flags = words(model=model, data=questions, batch_size=batch, micro_batch=micro_batch, out="run", **RECIPE)
    watch = commands.run([python, shared.INSIDE / "sft.py", *flags], folder)
    history = json_files.read_json(folder / "run/trainer_state.json")["log_history"]
    return watch, [step for step in history if "loss" in step]


def _figures(log: list[Json]) -> list[float]:
    return [step[key] for step in log for key in ("loss", "grad_norm")]


def trl(setting: Setting) -> dict[str, Json]:
    scratch = setting.scratch
    model = shared.model_folder(setting)
    python = environments.python_with("trl", REQUIREMENTS)
    data = setting.scenes(CLIPS, shared.FRAMES, QUESTIONS)

    # A first, short run compiles a side's bytecode, and brings its files into memory.
    _our_run(scratch / "topofuse-warm-up", model, data, steps=1)
    ours, log = _our_run(scratch / "topofuse", model, data, EPOCHS * CLIPS)

    # The peer's file lists the questions of all the epochs, in the order in which our run drew them.
    by_id = {question.id: question for question in read_questions(data, "train")}
    drawn = [by_id[name] for step in log for name in step["samples"]]
    first = shared.write_questions(scratch / "first.jsonl", drawn[:1])
    everything = shared.write_questions(scratch / "drawn.jsonl", drawn)

    _their_run(scratch / "trl-warm-up", python, model, first, batch=1, micro_batch=1)
    rows = []
    for micro_batch in MICRO_BATCHES:
        folder = scratch / f"trl-micro-batch-{micro_batch}"
        theirs, their_log = _their_run(folder, python, model, everything, QUESTIONS, micro_batch)
        error = difference(_figures(log), _figures(their_log))
        facts = {"peer": f"TRL {VERSION}", "peer_batch_size": micro_batch, "clips": CLIPS, "questions": len(drawn)}
        rows.append(row(ours, theirs, error, setting.tolerance, **facts))
    return {"trl": min(rows, key=lambda measured: measured["ratio"])}
