"""What evaluate.py does unasked: intervals over places, no score on trained places, and no task that vanishes."""

import shutil

import pytest

from helpers import load, noise, rows, script, write_rows
from topofuse import benchmarks
from topofuse.common import files
from topofuse.common.errors import UserError
from topofuse.model import checkpoint

QUICK = dict(max_new_tokens=1, workers=0)


def results(folder):
    return files.read_stored(folder / "results.json")


def asking(tmp_path, *records):
    noise(1)[0].save(tmp_path / "a.png")
    listed = [{"media": "a.png", "question": "Why?", "answer": "yes"} | record for record in records]
    return dict(benchmark="custom", data=write_rows(tmp_path / "asked.jsonl", listed))


def scored(tmp_path, name, flags, replies):
    predictions = [{"id": str(number), "prediction": reply} for number, reply in enumerate(replies, 1)]
    given = write_rows(tmp_path / f"{name}.jsonl", predictions)
    return script("evaluate score", predictions=given, out=tmp_path / name, **flags)


# --- Intervals ---


@pytest.mark.parametrize("stored", [None, "beside its data", "alone"])
def test_an_interval_resamples_places_and_not_photos(tmp_path, stored):
    """One of two places improves. That is no evidence, however many photos it has."""
    flags = asking(
        tmp_path, *({"scene": photo, "group": ("Hall", "den", "hall", "den")[photo % 4]} for photo in range(24))
    )
    runs = [scored(tmp_path, "a", flags, ["no"] * 24), scored(tmp_path, "b", flags, ["yes", "no"] * 12)]
    for run in runs if stored else []:  # as format 1 wrote them
        write_rows(run / "predictions.jsonl", [row | {"place": None} for row in rows(run / "predictions.jsonl")])
    if stored == "alone":
        flags["data"].unlink()

    out = script(f"evaluate compare {runs[0]} {runs[1]}", out=tmp_path / "compared")
    difference = files.read_stored(out / "comparison.json")["arms"]["b"]["overall"]["difference"]
    assert difference["value"] == 50
    assert difference["low"] is None if stored == "alone" else difference["low"] < 0


def test_two_scans_of_one_of_vsibenchs_rooms_are_one_place(tmp_path):
    row = dict(dataset="scannet", question_type="object_counting", question="How many?", ground_truth="3", options=None)
    names = ["scene0025_00", "scene0025_01", "scene0030_00"]
    write_rows(tmp_path / "test.jsonl", [row | {"id": name, "scene_name": name} for name in names])
    (tmp_path / "pruned_ids.txt").touch()
    first, second, third = (item.place for item in benchmarks.read(benchmarks.BENCHMARKS["vsibench"], tmp_path, "full"))
    assert first == second != third


# --- Places that the model trained on ---


@pytest.fixture(scope="module")
def trained(smolvlm, data, tmp_path_factory):
    flags = dict(model=smolvlm, data=data, geometry="none", lora=True, steps=1, batch_size=1, workers=0, merge=True)
    return script("train_fusion", out=tmp_path_factory.mktemp("trained") / "run", **flags)


def test_a_trained_place_is_refused_under_any_name_unless_allowed(trained, data, tmp_path):
    other = shutil.copytree(data, tmp_path / "other")
    renamed = rows(data / "train.jsonl")[0] | {"id": "again", "scene_id": "renamed", "group": "one"}
    write_rows(other / "val.jsonl", [renamed, rows(data / "val.jsonl")[0] | {"group": "one"}])
    write_rows(other / "train.jsonl", rows(data / "train.jsonl")[4:])
    flags = QUICK | dict(benchmark="synspat", data=other, out=tmp_path / "out")
    for model, split in ((trained, "val"), (trained / "merged", "val"), (trained, "all")):
        with pytest.raises(UserError, match=r"are about places that .* trained on.*--allow-seen"):
            script("evaluate run", model=model, split=split, **flags)
    out = script("evaluate run", model=trained, allow_seen=True, **flags)
    assert results(out)["seen"] == 2 and "trained on" in (out / "index.html").read_text()


@pytest.mark.parametrize("split, seen", [("val", 0), ("train", 2), ("all", 2)])
def test_its_own_folders_splits_need_no_flag_and_are_counted(trained, data, tmp_path, split, seen):
    out = script(
        "evaluate run", model=trained, benchmark="synspat", data=data, split=split, limit=2, out=tmp_path, **QUICK
    )
    assert results(out)["seen"] == seen


def test_the_places_carry_through_a_later_run_and_into_ones_own_questions(trained, data, tmp_path):
    talk = write_rows(tmp_path / "talk.jsonl", [{"prompt": "Two and two?", "completion": "4"}])
    later = script(
        "train_fusion",
        model=trained,
        data=talk,
        geometry="none",
        lora=True,
        steps=1,
        batch_size=1,
        workers=0,
        out=tmp_path / "b",
    )
    assert load(later).spec.trained_on == load(trained).spec.trained_on
    shutil.copy(data / rows(data / "train.jsonl")[0]["image_path"] / "000.png", tmp_path / "photo.png")
    with pytest.raises(UserError, match="1 of 2 questions"):
        script(
            "evaluate run", model=later, out=tmp_path / "out", **asking(tmp_path, {}, {"media": "photo.png"}), **QUICK
        )


# --- What is refused early, and what is shown ---


def test_a_whole_task_cannot_vanish(smolvlm, tmp_path):
    flags = asking(tmp_path, *[{"task": "easy"}] * 9, {"task": "hard", "media": "gone.png"})
    flags |= QUICK | dict(model=smolvlm, out=tmp_path / "out")
    with pytest.raises(UserError, match="1 of 1 questions of the task hard"):
        script("evaluate run", **flags)
    page = (script("evaluate run", max_skipped=1, **flags) / "index.html").read_text()
    assert "9 of the benchmark" in page and "1 could not be read" in page and "smolvlm" in page


def test_a_task_that_is_named_as_an_average_is_refused_before_any_answer(smolvlm, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "load", lambda *_: pytest.fail("the model loads"))
    with pytest.raises(UserError, match=r"asked\.jsonl:1: a task cannot be called 'overall'"):
        script("evaluate run", model=smolvlm, out=tmp_path / "out", **asking(tmp_path, {"task": "overall"}))
    assert not (tmp_path / "out").exists()


def test_a_long_answer_gets_room(smolvlm, tmp_path):
    answer = " ".join(["the red cube"] * 8)
    out = script("evaluate run", model=smolvlm, workers=0, out=tmp_path / "out", **asking(tmp_path, {"answer": answer}))
    assert results(out)["protocol"]["max_new_tokens"] > len(load(smolvlm).backbone.tokenizer.encode(answer)) > 16


def test_only_options_have_a_chance(tmp_path):
    flags = asking(tmp_path, {"task": "count", "answer": 3}, {"task": "side", "options": ["yes", "no"]})
    found = results(scored(tmp_path, "a", flags, ["3", "A"]))
    assert (found["tasks"]["count"]["chance"], found["tasks"]["side"]["chance"], found["chance"]) == (None, 50, None)


def test_a_comparison_names_the_models_and_gives_the_blind_floor(trained, smolvlm, data, tmp_path):
    flags = QUICK | dict(benchmark="synspat", data=data)
    runs = [
        script("evaluate run", model=model, out=tmp_path / name, **flags)
        for name, model in (("a", smolvlm), ("b", trained))
    ]
    table = (script(f"evaluate compare {runs[0]} {runs[1]}", out=tmp_path / "compared") / "table.md").read_text()
    floor = f"{results(runs[0])['blind_floor']:.1f}"
    assert any("blind floor" in line and floor in line for line in table.splitlines())
    assert all(results(run)["model"] in table for run in runs) and results(runs[0])["model"].startswith("smolvlm")
    assert floor in (runs[0] / "index.html").read_text()
