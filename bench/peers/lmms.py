"""18 questions a clip: `evaluate.py run` beside lmms-eval's own `huggingface` model, each as a whole command."""

import shutil
from pathlib import Path

from bench.peers import commands, environments, shared
from bench.setting import Setting
from bench.timing import Watch, row
from topofuse.common import files, json_files
from topofuse.common.json_files import Json
from topofuse.data.scenes import Question, read_questions

VERSION = "0.7.3"
REQUIREMENTS = [f"lmms-eval=={VERSION}", "filelock<4", "num2words"]  # it imports a module that filelock 4 has dropped
CLIPS = 3
QUESTIONS = 18
TOKENS = 16  # the longest reply, as evaluate.py has it for scenes
BATCH_SIZES = (1,)  # the peer runs once with each, and its fastest run counts

TASK = """\
task: scenes
dataset_path: json
dataset_kwargs:
  data_files:
    test: "{questions}"
test_split: test
output_type: generate_until
doc_to_messages: !function lmms_task.messages
doc_to_visual: !function lmms_task.frames
doc_to_text: question
doc_to_target: answer
process_results: !function lmms_task.score
generation_kwargs:
  max_new_tokens: {tokens}
  temperature: 0
  do_sample: false
metric_list:
  - metric: accuracy
    aggregation: mean
    higher_is_better: true
"""


def _write_task(folder: Path, questions: list[Question]) -> Path:
    folder.mkdir()
    listed = shared.write_questions(folder / "questions.jsonl", questions)
    (folder / "scenes.yaml").write_text(TASK.format(questions=listed, tokens=TOKENS))
    shutil.copy(shared.INSIDE / "lmms_task.py", folder)
    return folder


def _name_class(settings: Path, auto_class: str, name: str) -> None:
    auto_map = {auto_class: f"lmms_loader.{name}"}
    files.write_json(settings, json_files.read_json(settings) | {"auto_map": auto_map})


def _add_loader(model: Path) -> None:
    """Have lmms-eval open this folder with inside/lmms_loader.py, which says why. topofuse never runs such code."""
    shutil.copy(shared.INSIDE / "lmms_loader.py", model)
    _name_class(model / "config.json", "AutoModel", "Float32Loader")
    _name_class(model / "processor_config.json", "AutoProcessor", "ImagesOnlyProcessor")


def _our_run(folder: Path, model: Path, data: Path, limit: int) -> tuple[Watch, dict[str, str]]:
    """The time, and the reply to each question by its id."""
    command = commands.ours(
        "evaluate.py run",
        model=model,
        benchmark="synspat",
        data=data,
        split="train",
        clips_as="images",
        max_new_tokens=TOKENS,
        limit=limit,
        out="run",
    )
    watch = commands.run(command, folder)
    rows = json_files.read_rows(folder / "run/predictions.jsonl")
    return watch, {answered["id"]: answered["prediction"] for _, answered in rows}


def _their_run(folder: Path, python: Path, model: Path, task: Path, batch: int, limit: int) -> tuple[Watch, list[str]]:
    """The time, and the replies in the order of the questions."""
    command: commands.Command = [
        *(python, "-m", "lmms_eval"),
        *("--model", "huggingface"),
        *("--model_args", f"pretrained={model},device_map=cpu,trust_remote_code=True"),
        *("--device", "cpu"),
        *("--include_path", task),
        *("--tasks", "scenes"),
        *("--batch_size", str(batch)),
        *("--limit", str(limit)),
        *("--output_path", "run"),
        "--log_samples",
    ]
    watch = commands.run(command, folder)
    logs = list(folder.glob("run/**/*samples_scenes.jsonl"))
    if not logs:  # it exits with 0 even when it has failed
        raise RuntimeError(f"lmms-eval wrote no replies:\n{commands.end_of_log(folder)}")
    samples = [sample for _, sample in json_files.read_rows(logs[0])]
    samples.sort(key=lambda sample: sample["doc_id"])
    return watch, [sample["filtered_resps"].strip() for sample in samples]


def _check_same(ours: dict[str, str], theirs: list[str], questions: list[Question]) -> None:
    for question, reply in zip(questions, theirs, strict=True):
        if ours[question.id] != reply:
            raise AssertionError(f"to {question.id} we reply {ours[question.id]!r}, and lmms-eval {reply!r}")


def lmms_eval(setting: Setting) -> dict[str, Json]:
    scratch = setting.scratch
    model = shared.model_folder(setting)
    _add_loader(model)
    python = environments.python_with("lmms_eval", REQUIREMENTS)
    data = setting.scenes(CLIPS, shared.FRAMES, QUESTIONS)
    questions = read_questions(data, "train")
    task = _write_task(scratch / "task", questions)

    # A first run on one question compiles a side's bytecode, and brings its files into memory.
    _our_run(scratch / "topofuse-warm-up", model, data, limit=1)
    ours, replies = _our_run(scratch / "topofuse", model, data, len(questions))

    _their_run(scratch / "lmms-eval-warm-up", python, model, task, batch=1, limit=1)
    watches = {}
    for batch in BATCH_SIZES:
        folder = scratch / f"lmms-eval-batch-{batch}"
        watches[batch], their_replies = _their_run(folder, python, model, task, batch, len(questions))
        _check_same(replies, their_replies, questions)

    best = min(watches, key=lambda batch: watches[batch].seconds)
    facts = {"peer": f"lmms-eval {VERSION}", "peer_batch_size": best, "clips": CLIPS, "questions": len(questions)}
    return {"lmms_eval": row(ours, watches[best], error=0.0, allowed=0.0, **facts)}
