"""What a second import keeps, and which scans are one place."""

import shutil

import numpy as np
import pytest

from helpers import ROOT, rows, script, write_rows
from scan_files import CUBES, film, plain_scan, read_json, run_import, save, split, write_plain
from topofuse.common.errors import UserError
from topofuse.data.scenes import read_questions
from topofuse.scans import sheets
from topofuse.scans.splits import Entry, divide

ANY_SKIPPED = ("--max-skipped", "1")


@pytest.fixture(autouse=True)
def no_sheet(monkeypatch):
    monkeypatch.setattr(sheets, "draw", lambda entries, path: None)


@pytest.fixture(scope="module")
def filmed():
    return film(CUBES[:2], frames=1, width=48, height=36)


@pytest.fixture
def photo(filmed, tmp_path):
    """Makes a scan of one photo, which is its own unless it is given another's."""
    scan = plain_scan(filmed, tmp_path, depth=False)

    def make(scan_id, image=None, **fields):
        if image is None:
            image = f"{scan_id}.png"
            save(
                np.random.default_rng(list(scan_id.encode())).integers(0, 256, (36, 48, 3), np.uint8), tmp_path / image
            )
        return scan | {"id": scan_id, "frames": [scan["frames"][0] | {"image": image}]} | fields

    return make


def imported(folder, scans, *flags):
    """Each scan's split."""
    out = run_import("plain", write_plain(folder, *scans), folder / "out", "--kinds", "size", *flags)
    return {question.clip.scene_id: question.clip.split for question in read_questions(out, "all")}


def test_one_photo_one_name_in_two_cases_and_rescans_are_one_place(photo, tmp_path):
    scans = [photo("a", group="Kitchen"), photo("b", group="kitchen"), photo("scene0000_00"), photo("scene0000_01")]
    scans += [photo("c"), photo("copy", "copy.png", group="hall"), photo("d", group="hall")]
    shutil.copy(tmp_path / "c.png", tmp_path / "copy.png")
    imported(tmp_path, scans, "--val-share", "0.5")
    places = {question.clip.scene_id: question.clip.place for question in read_questions(tmp_path / "out", "all")}
    assert [places[scan["id"]] for scan in scans] == ["Kitchen"] * 2 + ["scene0000_00"] * 2 + ["c"] * 3


@pytest.mark.parametrize("seed", range(5))
def test_a_place_keeps_its_split_as_others_come_and_go(seed):
    earlier = {}
    for count in [*range(1, 40), 5, 40]:
        scans = {str(number): Entry(str(number)) for number in range(count)}
        entries = divide(scans, earlier, 0.3, seed).entries
        assert all(entries[name].split == entry.split for name, entry in earlier.items())
        earlier = entries
    assert [entry.split for entry in earlier.values()].count("val") == 12


def test_a_scans_own_split_is_read_and_puts_no_place_in_both(photo, tmp_path):
    scans = [photo(name, split=name) for name in ("train", "val", "test")]
    scans += [photo("a", group="g", split="train"), photo("b", group="g", split="Test"), photo("typo", split="tset")]
    first = imported(tmp_path, scans, "--val-share", "1", *ANY_SKIPPED)
    assert first == {"train": "train", "val": "val", "test": "val", "a": "val", "b": "val"}

    scans += [photo("late", group="train", split="test"), photo("also", group="val", split="train")]
    assert imported(tmp_path, scans, *ANY_SKIPPED) == first | {"also": "val"}
    skipped = read_json(tmp_path / "out/import.json")["skipped"]
    assert "must be train, val or test" in skipped["typo"] and "already in train.jsonl" in skipped["late"]

    scans[2]["split"] = "train"
    assert imported(tmp_path, scans, *ANY_SKIPPED)["test"] == "train"


def test_a_scan_that_joins_two_places_takes_the_held_out_one_to_training(photo, tmp_path):
    scans = [photo("a"), photo("b")]
    held_out = max(imported(tmp_path, scans).items(), key=lambda pair: pair[1])[0]
    (row, *_) = split(tmp_path / "out", "val")
    write_rows(tmp_path / "out/val.jsonl", [*split(tmp_path / "out", "val"), row | {"id": "mine"}])
    assert set(imported(tmp_path, [*scans, photo("both", "a.png", group="b")]).values()) == {"train"}
    assert [row["scene_id"] for row in split(tmp_path / "out", "train") if row["id"] == "mine"] == [held_out]


def test_a_users_rows_outlast_a_mended_scan_and_a_failed_import(photo, tmp_path):
    scans = [photo("a", split="train"), photo("b", split="train")]
    imported(tmp_path, scans)
    path = tmp_path / "out/train.jsonl"
    first, *others = rows(path)
    mine = [first | {"id": "a_t0_q9", "question": "What colour?", "answer": "red"}, first | {"answer": "1"}]
    before = write_rows(path, [*mine, *others]).read_bytes()
    imported(tmp_path, scans)
    assert path.read_bytes() == before

    scans[0]["objects"] = [thing | {"name": thing["name"].title()} for thing in scans[0]["objects"]]
    with pytest.raises(UserError, match="over --max-skipped"):
        imported(tmp_path, [*scans, photo("broken", "gone.png")])
    assert not path.exists()
    imported(tmp_path, scans)
    assert rows(path)[:2] == [row | {"object_names": ["Sofa", "Table"]} for row in mine]


def test_rendering_again_keeps_a_users_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("render_scenes.contact_sheet", lambda *_: None)
    flags = dict(out=tmp_path, scenes=2, frames=1, size=48, trajectories=1, questions=1, workers=1)
    path = script("render_scenes", **flags) / "val.jsonl"
    before = write_rows(path, [*rows(path), rows(path)[0] | {"id": "mine"}]).read_bytes()
    script("render_scenes", **flags)
    assert path.read_bytes() == before


def test_a_folder_of_format_1_keeps_its_rows_and_takes_new_scans(tmp_path, photo, capsys):
    """Two of its scans were warned of, and here they also ask for other splits than they got."""
    shutil.unpack_archive(ROOT / "tests/stored/release-0.4.1.zip", tmp_path)
    out = tmp_path / "rooms"
    path = tmp_path / "scans/scans.jsonl"
    before = {name: split(out, name) for name in ("train", "val")}
    scans = [scan | {"split": "test"} for scan in rows(path)]
    for _ in range(2):
        run_import("plain", write_rows(path, scans), out)
        assert {name: split(out, name) for name in before} == before
        assert "2 scans, such as room-0, stay where" in capsys.readouterr().err

    new = photo("new")
    new["frames"][0] |= {"image": "../new.png", "mask": "../mask/0.png"}
    run_import("plain", write_rows(path, [*scans, new]), out)
    for name, kept in before.items():
        assert split(out, name)[: len(kept)] == kept
    assert "new" in {question.clip.scene_id for question in read_questions(out, "all")}
