"""What a trainer does unasked: its plan, the rows that it leaves out, and the changes that it notices."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import train_dirichlet
import train_fusion
from helpers import conversation, log, noise, rows, script, write_rows
from topofuse.common import ranks
from topofuse.common.errors import LeftOut, UserError
from topofuse.data import conversations
from topofuse.training.run import fit_to_data


@pytest.fixture
def flags(smolvlm, tmp_path):
    for number, image in enumerate(noise(24, (16, 16))):
        image.save(tmp_path / f"{number}.bmp")
    short = dict(steps=2, batch_size=2, save_every=1, workers=0)
    return short | dict(model=smolvlm, geometry="none", lora=True, out=tmp_path / "run")


def about(*images, answer="A", **keys):
    return [conversation("<image>What?", answer, image=f"{image}.bmp", **keys) for image in images]


# --- The plan ---


@pytest.mark.parametrize(
    "trainer, words, count, world, expected",
    [
        (train_fusion, "", 225_000, 32, (3516, 64, 1e-5, 0.03)),  # the papers' own runs
        (train_dirichlet, "", 2000, 1, (500, 4, 1e-4, 50)),
        (train_fusion, "--lora", 3000, 1, (100, 30, 2e-4, 0.03)),
        (train_fusion, "--lora --lr 1e-5", 3000, 8, (125, 24, 1e-5, 0.03)),
        (train_fusion, "", 200, 1, (100, 4, 1e-5, 0.03)),
        (train_fusion, "", 110, 1, (82, 4, 1e-5, 0.03)),
        (train_fusion, "", 110, 8, (41, 8, 1e-5, 0.03)),
        (train_fusion, "--batch-size 64", 110, 1, (5, 64, 1e-5, 0.03)),
        (train_fusion, "--steps 7", 110, 1, (7, 64, 1e-5, 0.03)),
        (train_fusion, "--epochs 10", 110, 1, (100, 11, 1e-5, 0.03)),
        (train_fusion, "--epochs 0.5 --batch-size 5", 110, 1, (11, 5, 1e-5, 0.03)),
        (train_dirichlet, "", 110, 1, (82, 4, 1e-4, 9)),
        (train_dirichlet, "", 18000, 8, (500, 8, 1e-4, 50)),
        (train_dirichlet, "--epochs 2 --warmup 30", 110, 1, (55, 4, 1e-4, 30)),
        (train_dirichlet, "--steps 2000", 110, 1, (2000, 4, 1e-4, 50)),
    ],
)
def test_the_plan_follows_the_data(monkeypatch, capsys, trainer, words, count, world, expected):
    monkeypatch.setattr(ranks, "WORLD", world)
    own = ["--no-basis"] if trainer is train_dirichlet else []
    args = trainer.parse_args(["--data", "d", "--out", "o", *own, *words.split()])
    fit_to_data(args, count)
    assert (args.steps, args.batch_size, args.lr, args.warmup) == expected
    assert capsys.readouterr().out.startswith(f"plan: {args.steps} steps of {args.batch_size} samples")


@pytest.mark.parametrize("words", ["--lora-rank 8", "--distill-layer 2", "--read-out-layers 2", "--steps 1 --epochs 1"])
def test_a_flag_that_would_train_something_else_is_an_error(words):
    with pytest.raises(SystemExit):
        train_fusion.parse_args(["--data", "d", "--out", "o", *words.split()])


# --- Leaks ---


def test_vsibenchs_rooms_are_left_out_unless_allowed(flags, tmp_path, capsys):
    (tmp_path / "scene0025_00").mkdir()
    shutil.copy(tmp_path / "0.bmp", tmp_path / "scene0025_00/0.bmp")
    data = write_rows(tmp_path / "talk.jsonl", about("scene0025_00/0", 1))
    trained = {name for step in log(script("train_fusion", data=data, **flags)) for name in step["samples"]}
    assert trained == {"talk.jsonl:2"} and "1 rows show a room that VSI-Bench" in capsys.readouterr().out
    allowed = script("train_fusion", data=data, allow_vsibench=True, **flags | {"out": tmp_path / "allowed"})
    assert len(set(log(allowed)[0]["samples"])) == 2


@pytest.mark.parametrize("name", ["train_fusion", "train_dirichlet"])
def test_a_scene_in_both_splits_is_refused(flags, data, tmp_path, name):
    both = shutil.copytree(data, tmp_path / "data")
    write_rows(both / "val.jsonl", [*rows(data / "val.jsonl"), rows(data / "train.jsonl")[0] | {"id": "again"}])
    if name == "train_dirichlet":
        flags |= dict(geometry=None, lora=None, no_basis=True, lora_layers="2", eval_every=0)
    with pytest.raises(UserError, match=r"is in both train\.jsonl and val\.jsonl"):
        script(name, data=both, **flags)


def test_eval_data_leaves_out_what_trains_whatever_its_id_name_or_layout(flags, tmp_path):
    shutil.copy(tmp_path / "0.bmp", tmp_path / "copy.bmp")
    chat = [{"role": "user", "content": "What?"}, {"role": "assistant", "content": "A"}]
    held_out = [
        *about(0, "copy", id="other"),
        {"messages": chat, "images": ["1.bmp"]},
        *about(2),
        *about(0, answer="B"),
    ]
    sources = dict(
        data=write_rows(tmp_path / "a.jsonl", about(0, 1)), eval_data=write_rows(tmp_path / "b.jsonl", held_out)
    )
    assert rows(script("train_fusion", **sources, **flags) / "validation.jsonl")[0]["questions"] == 2


def test_eval_data_leaves_out_a_place_that_trains_under_another_name(flags, data, tmp_path):
    other = shutil.copytree(data, tmp_path / "other")
    renamed = rows(data / "train.jsonl")[0] | {"id": "again", "scene_id": "renamed"}
    write_rows(other / "val.jsonl", [renamed, rows(data / "val.jsonl")[0]])
    run = script("train_fusion", data=data, eval_data=other, **flags)
    assert rows(run / "validation.jsonl")[0]["questions"] == 1


# --- Rows that are lost ---


@pytest.mark.parametrize("lost", ["source", "task"])
def test_a_whole_source_or_task_cannot_vanish(flags, tmp_path, lost):
    long = about(0, 1, answer="very " * 200, question_type="essay")
    sources = [write_rows(tmp_path / "easy.jsonl", about(*range(18)) + (long if lost == "task" else []))]
    sources += [write_rows(tmp_path / "mine.jsonl", long)] if lost == "source" else []
    flags |= dict(data=sources, max_tokens=200, steps=1, batch_size=20)
    with pytest.raises(UserError, match="skipped of mine.jsonl" if lost == "source" else "skipped of the task essay"):
        script("train_fusion", **flags)


@pytest.mark.parametrize("finished", [False, True])
def test_changed_media_of_any_row_that_trained_is_noticed(flags, tmp_path, finished):
    data = write_rows(tmp_path / "talk.jsonl", about(*range(24)))
    flags |= dict(data=data, steps=1, batch_size=23)
    run = script("train_fusion", **flags)
    if not finished:
        shutil.rmtree(run / "final")
    trained = {int(name.partition(":")[2]) - 1 for name in log(run)[0]["samples"]}
    assert max(trained) > 20

    (untrained,) = set(range(24)) - trained
    original = (tmp_path / f"{max(trained)}.bmp").read_bytes()
    for number in (max(trained), untrained):
        noise(1, (16, 16), seed=1)[0].save(tmp_path / f"{number}.bmp")  # as large as it was
    with pytest.raises(
        UserError, match=f"media of 1 rows that it trained on has changed, such as talk.jsonl:{max(trained) + 1}"
    ):
        script("train_fusion", **flags)
    (tmp_path / f"{max(trained)}.bmp").write_bytes(original)
    assert (script("train_fusion", **flags) / "final").is_dir()


# --- Objects that the model is not shown ---


@pytest.fixture
def room(tmp_path):
    """Two tall frames. The lamp is at the top of both, and the rug only in the second. No frame shows the piano."""
    clip = tmp_path / "room/scenes/s/t0"
    names = ["lamp", "chair", "table", "rug", "piano", "object"]
    for number in range(2):
        mask = np.zeros((300, 100), np.uint8)
        mask[:20], mask[140:150], mask[150:160], mask[160:170] = 1, 2, 3, 6
        mask[130:140] = 4 * number
        for kind, picture in (("masks", Image.fromarray(mask)), ("frames", noise(1, (100, 300), number)[0])):
            (clip / kind).mkdir(parents=True, exist_ok=True)
            picture.save(clip / kind / f"{number}.png")
    pose = [[1, 0, 0, 0], [0, 0, -1, 0], [0, 1, 0, 0], [0, 0, 0, 1]]
    cameras = {"intrinsics": np.eye(3).tolist(), "world_to_camera": [pose] * 2}
    (clip.parent / "scene.json").write_text(json.dumps({"trajectories": [cameras]}))

    shared = dict(
        scene_id="s", trajectory=0, image_path="scenes/s/t0/frames", answer="1", kind="own", object_names=names
    )
    shared["object_coords"] = [[index, 2 * index, 0] for index in range(6)]
    asked = {
        name: f"From the closest point of each object, how far is the chair from the {name}?" for name in names[:5]
    }
    write_rows(tmp_path / "room/train.jsonl", [shared | {"id": name, "question": text} for name, text in asked.items()])
    return tmp_path / "room"


@pytest.mark.parametrize("words, lost", [("", ""), ("--frames 1", "rug"), ("--resize crop:100", "lamp")])
def test_no_question_or_target_is_about_what_the_view_lacks(smolvlm, room, words, lost):
    given = ["--model", smolvlm, "--data", room, "--geometry", "none", "--read-out", 1, "--out", "o", *words.split()]
    run, _, _ = train_fusion.set_up(train_fusion.parse_args(list(map(str, given))))
    for row in run.data.rows:
        if row.id == lost:
            with pytest.raises(LeftOut, match=f"asks about the {lost}"):
                run.load(row)
        else:
            assert run.load(row).per_token["read_out"][:, 0].isfinite().sum() == (1 if row.id == "piano" else 2)


def test_a_word_of_the_template_is_no_objects_name():
    text = "Measuring from the closest point of each object, how far is the chair from the table?"
    assert [index for _, index in conversations.mentions(text, ["object", "point", "chair", "table"])] == [2, 3]


def test_what_is_left_out_is_counted_and_is_not_skipped(flags, room):
    run = script("train_fusion", data=room, frames=1, max_skipped=0, **flags | dict(steps=1, batch_size=5))
    (step,) = log(run)
    assert (list(step["left_out"]), step["skipped"]) == (["rug"], {})


def test_one_row_that_cannot_be_read_is_no_task_of_its_own(flags, tmp_path):
    data = write_rows(tmp_path / "talk.jsonl", [*about(*range(7)), conversation("A question with no answer")])
    (step,) = log(script("train_fusion", data=data, **flags | dict(steps=1, batch_size=8)))
    assert list(step["skipped"]) == ["talk.jsonl:8"]
