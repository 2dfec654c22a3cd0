"""The installed plug-in, run by the real lmms-eval on local tasks. `make test-lmms-eval` builds the environment."""

import os
import subprocess
import sys

import pytest

from helpers import fuse, load, noise, rows, save, script, write_rows, write_video

pytestmark = pytest.mark.lmms_eval

FUNCTIONS = """
from PIL import Image

def visuals(doc):
    return [name if name.endswith(".mp4") else Image.open(name) for name in doc["media"]]

def text(doc):
    return doc["question"] + "\\nPlease answer the question using a single word or phrase."
"""
TASK = """
dataset_path: json
dataset_kwargs: {data_files: {test: items.jsonl}}
test_split: test
doc_to_visual: !function functions.visuals
doc_to_text: !function functions.text
doc_to_target: answer
"""
GENERATING = """
task: generating
output_type: generate_until
generation_kwargs: {max_new_tokens: 5, do_sample: false}
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
"""
CHOOSING = """
task: choosing
output_type: multiple_choice
doc_to_choice: [left, right]
metric_list: [{metric: acc, aggregation: mean, higher_is_better: true}]
"""


@pytest.fixture
def folder(tmp_path):
    write_video(tmp_path / "v.mp4", 9)
    for index, frame in enumerate([*noise(2), *noise(1, (64, 96))]):
        frame.save(tmp_path / f"{index}.png")
    media = [["v.mp4"], ["0.png"], ["1.png", "2.png"]]
    questions = ["Where is the sofa?", "Is the red cube behind the blue sphere?"]
    items = [{"media": shown, "question": question, "answer": "left"} for question in questions for shown in media]
    write_rows(tmp_path / "items.jsonl", items)
    (tmp_path / "tasks").mkdir()
    for name, text in {"functions.py": FUNCTIONS, "a.yaml": TASK + GENERATING, "b.yaml": TASK + CHOOSING}.items():
        (tmp_path / "tasks" / name).write_text(text)
    return tmp_path


def lmms_eval(folder, model, task, *more, launcher=()):
    """It runs away from the checkout, whose evaluate.py would shadow a package that lmms-eval imports."""
    words = ["--model", "topofuse", "--model_args", f"pretrained={model},frames=4", "--device", "cpu", *more]
    words += ["--include_path", "tasks", "--tasks", task, "--batch_size", "2", "--log_samples", "--output_path", "logs"]
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "hf")}
    command = [sys.executable, *launcher, "-m", "lmms_eval", *words]
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)


def sample_log(folder, done):
    logs = list(folder.glob("logs/**/*samples*.jsonl"))
    assert len(logs) == 1, done.stdout + done.stderr  # lmms-eval exits with 0 even when it fails
    return logs[0]


TWO_RANKS = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


@pytest.mark.parametrize(
    "family, fused, more, launcher",
    [("smolvlm", True, [], []), ("qwen35", False, ["--force_simple"], []), ("smolvlm", False, [], TWO_RANKS)],
    ids=["fused", "simple", "two ranks"],
)
def test_its_replies_equal_those_of_evaluate(folder, models, dinov2, family, fused, more, launcher):
    model = models[family]
    if fused:
        save(fuse(load(model), dinov2), model := folder / "fused")
    log = sample_log(folder, lmms_eval(folder, model, "generating", *more, launcher=launcher))
    flags = dict(benchmark="custom", data=folder / "items.jsonl")
    resize = None if fused else "stock"
    ours = script(
        "evaluate run", model=model, resize=resize, frames=4, max_new_tokens=5, workers=0, out=folder / "ours", **flags
    )
    theirs = script("evaluate score", predictions=log, out=folder / "theirs", **flags)
    replies = [[row["prediction"] for row in rows(out / "predictions.jsonl")] for out in (ours, theirs)]
    assert replies[0] == replies[1] and len(set(replies[0])) > 1


def test_a_task_that_ranks_options_by_their_loss(folder, smolvlm):
    logged = rows(sample_log(folder, lmms_eval(folder, smolvlm, "choosing", "--force_simple")))
    assert len(logged) == 6
    for row in logged:
        left, right = (float(loss) for loss, _ in row["filtered_resps"])
        assert min(left, right) > 0 and row["acc"] == (left < right)


def test_a_mistake_ends_it_with_an_error(folder):
    done = lmms_eval(folder, "nowhere", "generating")
    assert done.returncode == 1 and "error: nowhere is neither a folder nor a hub id" in done.stderr
