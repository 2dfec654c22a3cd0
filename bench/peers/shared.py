"""What topofuse and a peer are both given."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from transformers import AutoProcessor

from bench.setting import Setting
from topofuse.common.json_files import Json
from topofuse.common.weights import Weights
from topofuse.data.scenes import Question
from topofuse.media.images import frame_files

INSIDE = Path(__file__).parent / "inside"
FRAMES = 4


def model_folder(setting: Setting) -> Path:
    """SmolVLM, with a processor that makes one tile of a frame, as topofuse always does."""
    if setting.name != "cpu":
        raise ValueError("the peers are measured only on a CPU, with the real SmolVLM")
    weights = Weights.find(setting.model(on_gpu=""))
    folder = setting.scratch / "one-tile"
    folder.mkdir()
    for path in weights.tensor_files():
        (folder / path.name).symlink_to(path.resolve())
    for name in ("config.json", "generation_config.json"):
        shutil.copyfile(weights.folder / name, folder / name)

    # lmms-eval pads a batch on the side that the tokenizer names, and only the left gives the right replies.
    processor = AutoProcessor.from_pretrained(weights.folder, padding_side="left")
    images = processor.image_processor
    images.do_image_splitting = False
    images.size = images.max_image_size  # or a peer would enlarge each frame for tiling, again for every question
    processor.save_pretrained(folder)
    return folder


def as_row(question: Question) -> Json:
    frames = [str(path) for path in frame_files(question.clip.folder)]
    return {"id": question.id, "frames": frames, "question": question.text, "answer": question.answer}


def write_questions(path: Path, questions: Iterable[Question]) -> Path:
    """A JSONL file for a peer to read."""
    path.write_text("".join(json.dumps(as_row(question)) + "\n" for question in questions))
    return path
