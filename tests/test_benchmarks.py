"""Each benchmark from start to finish, on a made-up miniature in its published file layout."""

import io
import json
import shutil
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import evaluate
from helpers import fuse, load, noise, rows, save, script, write_rows, write_video
from topofuse import benchmarks, geometry
from topofuse.benchmarks.blink import BLINK_TASKS
from topofuse.common import weights
from topofuse.common.errors import UserError
from topofuse.media import video
from topofuse.model import checkpoint

CHOOSE = "Answer with the option's letter from the given choices directly."
ONE_WORD = "Please answer the question using a single word or phrase."


def png(seed, size=(96, 64)):
    noise(1, size, seed)[0].save(buffer := io.BytesIO(), "PNG")
    return {"bytes": buffer.getvalue(), "path": None}


def parquet(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(records), path, row_group_size=2)


@pytest.fixture(scope="module")
def hub_files(tmp_path_factory):
    root = tmp_path_factory.mktemp("benchmarks")
    items = []
    for scene, (dataset, name) in enumerate([("scannet", "scene0900_00"), ("arkitscenes", "40000001")]):
        write_video(root / f"vsibench/{dataset}/{name}.mp4", 6, picture=np.asarray(noise(1, (64, 48), scene)[0]))
        keys = "dataset", "scene_name", "question_type", "question", "options", "ground_truth"
        asked = [
            ("object_counting", "How many?", None, "3"),
            ("object_counting", "How many cubes?", None, "2"),
            ("route_planning", "Where?", ["A. left", "B. right"], "B"),
        ]
        items += [dict(zip(keys, (dataset, name, *values), strict=True)) for values in asked]
    write_rows(root / "vsibench/test.jsonl", [item | {"id": i} for i, item in enumerate(items)])
    (root / "vsibench/pruned_ids.txt").write_text("0\n")
    shutil.make_archive(root / "vsibench/scannet", "zip", root / "vsibench", "scannet")  # one zipped, one unpacked
    shutil.rmtree(root / "vsibench/scannet")

    for kind, sources in (("2D", ["ADE20K", "COCO", "COCO"]), ("3D", ["Omni3D"])):
        common = {"type": kind, "task": "Count", "question": "How many?", "choices": ["2", "0"], "answer": "(B)"}
        records = [common | {"idx": i, "source": s, "image": png(i, (64 + 32 * i, 64))} for i, s in enumerate(sources)]
        parquet(root / f"cvbench/test_{kind.lower()}.parquet", records)

    (root / "mindcube").mkdir()
    with zipfile.ZipFile(root / "mindcube/data.zip", "w") as archive:
        images = [f"other_all_image/among/vase/{i}.png" for i in range(3)]
        for i, name in enumerate(images):
            archive.writestr(f"data/{name}", png(i)["bytes"])
        records = [
            {"id": name, "question": "Behind? A. Door B. Sofa C. Desk", "images": images[:n],
            "gt_answer": "B", "type": n, "meta_info": [["a"], None]}
            for name, n in (("among_1", 2), ("aroundnew_2", 3), ("translation_3", 2))
        ]  # fmt: skip
        for name in ("MindCube_tinybench", "MindCube"):
            archive.writestr(f"data/raw/{name}.jsonl", "\n".join(map(json.dumps, records)))

    for i, task in enumerate(BLINK_TASKS):
        pictures = {"image_1": png(i), "image_2": None if i else png(9, (50, 70)), "image_3": None, "image_4": None}
        record = {
            "idx": f"val_{task}_1",
            "question": "no",
            "prompt": "Near?\n(A) x\n(B) y",
            "choices": ["x", "y"],
            "answer": "(B)",
        }
        parquet(root / f"blink/{task}/val-00000-of-00001.parquet", [record | pictures])

    tasks = {
        "depth_prediction_oc_mv": "1.5",
        "position_matching": "A",
        "view_change_infer": "move_left:1",
        "spatial_imagination_oc": "B",
    }
    records = [
        {
            "id": i,
            "task": task,
            "question": "Q?",
            "answer": answer,
            "image": [png(j)["bytes"] for j in range(1 + i % 3)],
        }
        for i, (task, answer) in enumerate(tasks.items())
    ]
    parquet(root / "sparbench/data/test-00000-of-00002.parquet", records[:3])
    parquet(root / "sparbench/data/test-00001-of-00002.parquet", records[3:])

    write_video(root / "mine/clips/a.mp4", 5)
    (root / "mine/photos").mkdir()
    noise(1)[0].save(root / "mine/photos/b.jpg")
    own = [
        {"media": "clips\\a.mp4", "question": "Side?", "options": ["left", "right"], "answer": "Right"},
        {"media": ["photos/b.jpg", "photos/b.jpg"], "question": "How many?", "answer": 3, "task": "count"},
        {"media": "photos", "question": "Colour?", "answer": "dark red", "note": "extra"},
    ]
    write_rows(root / "mine/questions.jsonl", own)
    return {name: root / name for name in benchmarks.BENCHMARKS} | {"custom": root / "mine/questions.jsonl"}


VIDEO = "These are frames of a video."
EXPECTED = {  # the prompts, and how many images each item has
    "vsibench": ({0: f"{VIDEO}\nHow many?\n{ONE_WORD}",
                  2: f"{VIDEO}\nWhere?\nOptions:\nA. left\nB. right\n{CHOOSE}"}, [6] * 6),
    "cvbench": ({0: f"{VIDEO}\nHow many?\nOptions:\nA. 2\nB. 0\n{CHOOSE}"}, [1] * 4),
    "mindcube": ({}, [2, 3, 2]),
    "blink": (
        {0: "Return exactly one uppercase option letter from the given choices (A, B). Do not output any explanation, "
            "punctuation, or extra text.\nNear?\n(A) x\n(B) y"},
        [2, 1, 1],
    ),
    "sparbench": (
        {0: f"\nQ?\n{ONE_WORD}", 2: "\nQ?\n\n", 3: f"\nQ?\n\n{CHOOSE}",
         1: "\nQ?\nThe values represent the bounding box coordinates normalized to a 0-1000 scale, with the top-left "
            f"corner as the origin of the image.\n{CHOOSE}"},
        [1, 2, 3, 1],
    ),
    "custom": ({0: f"Side?\nOptions:\nA. left\nB. right\n{CHOOSE}"}, [5, 2, 1]),
}  # fmt: skip


def results(folder):
    return json.loads((folder / "results.json").read_text())


def replies(folder):
    return [row["prediction"] for row in rows(folder / "predictions.jsonl")]


@pytest.mark.parametrize("name", EXPECTED)
def test_a_benchmark_runs_and_a_perfect_model_scores_100(name, hub_files, models, tmp_path):
    benchmark, (prompts, counts) = benchmarks.BENCHMARKS[name], EXPECTED[name]
    items = benchmarks.read(benchmark, hub_files[name], benchmark.splits[0])
    assert {i: items[i].prompt for i in prompts} == prompts and [len(item.media.load(32)) for item in items] == counts

    flags = dict(model=models["qwen35"], benchmark=name, data=hub_files[name], max_new_tokens=3, resize="native")
    fast = script("evaluate run", out=tmp_path / "fast", **flags)
    plain = script("evaluate run", out=tmp_path / "plain", no_prefix_reuse=True, workers=0, **flags)
    assert replies(fast) == replies(plain) and len(replies(fast)) == len(items) and not results(fast)["partial"]
    assert results(fast)["protocol"]["prompt"] and results(fast)["averaging"]

    perfect = write_rows(tmp_path / "perfect.jsonl", [{"id": item.id, "prediction": item.answer} for item in items])
    result = results(
        script("evaluate score", benchmark=name, data=hub_files[name], predictions=perfect, out=tmp_path / "scored")
    )
    assert (result["overall"], result["lenient"], result["unparsed_share"]) == (100, 100, 0)


@pytest.mark.parametrize("fused", [False, True])
def test_a_scene_is_decoded_and_encoded_once_and_the_answers_are_the_plain_paths(
    vlm, vggt, hub_files, fused, tmp_path, monkeypatch
):
    if fused:
        save(fuse(load(vlm), vggt), tmp_path / "fused")
    calls = []
    for owner, name in (
        (video.Video, "read"),
        (type(load(vlm).backbone), "encode"),
        (geometry.Encoder, "__call__"),
    ):
        original = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *args, name=name, original=original: calls.append(name) or original(*args)
        )
    flags = dict(model=tmp_path / "fused" if fused else vlm, benchmark="vsibench", data=hub_files["vsibench"], frames=3)
    flags |= dict(max_new_tokens=3, resize="native", workers=0)
    fast = replies(script("evaluate run", out=tmp_path / "fast", **flags))
    once = ["read", "encode", "__call__"][: 2 + fused]
    assert calls == once * 2
    assert replies(script("evaluate run", out=tmp_path / "plain", no_prefix_reuse=True, **flags)) == fast
    assert calls == once * (2 + 6)


def test_the_protocols_settings(models, hub_files, tmp_path):
    def protocol(family, name, **flags):
        args = evaluate.parse_args(
            ["run", f"--model={models.get(family, family)}", f"--benchmark={name}", "--data=d", "--out=o"]
        )
        backbone = evaluate.apply_protocol(args, benchmarks.BENCHMARKS[name], []).backbone
        return backbone.resize.rule, backbone.clips_as, args.frames, args.max_new_tokens, bool(backbone.system)

    assert protocol("qwen35", "vsibench") == ("area:200704-1605632", "images", 32, 16, True)
    assert protocol("qwen25", "blink") == ("crop:518", "images", 32, 1024, True)
    assert protocol("qwen25", "mindcube") == ("area:3136-230400", "images", 32, 4096, False)
    assert protocol("qwen25", "synspat") == ("native", "video", None, 16, True)
    for rule, expected in (("crop:140", "crop:140"), ("native", "area:200704-1605632")):
        save(load(models["qwen35"], rule), tmp_path / rule[:4])
        assert protocol(tmp_path / rule[:4], "sparbench") == (expected, "images", 32, 100, True)


def test_the_controls(smolvlm, vggt, hub_files, tmp_path):
    save(fuse(load(smolvlm), vggt), tmp_path / "fused")
    flags = dict(
        model=tmp_path / "fused",
        benchmark="vsibench",
        data=hub_files["vsibench"],
        frames=2,
        max_new_tokens=4,
        workers=0,
    )
    controls = {
        None: {},
        "blind": {"blind": True},
        "geometry zero": {"geometry_control": "zero"},
        "geometry other": {"geometry_control": "other"},
    }
    runs = {
        name: script("evaluate run", out=tmp_path / str(name), **flags, **control) for name, control in controls.items()
    }
    assert [results(run)["protocol"]["control"] for run in runs.values()] == list(controls)
    assert len({tuple(replies(run)) for run in runs.values()}) == 4
    assert (
        replies(runs["blind"])[:3] == replies(runs["blind"])[3:] and replies(runs[None])[:3] != replies(runs[None])[3:]
    )
    with pytest.raises(UserError, match="needs a fused model"):
        script("evaluate run", **flags | dict(model=smolvlm, geometry_control="zero", out=tmp_path / "no"))


def test_missing_and_damaged_media_is_never_scored_and_is_picked_up_once_mended(
    smolvlm, hub_files, tmp_path, monkeypatch, capsys
):
    data = shutil.copytree(hub_files["vsibench"], tmp_path / "data")
    clip = data / "arkitscenes/40000001.mp4"
    whole = clip.read_bytes()
    clip.unlink()
    flags = dict(model=smolvlm, benchmark="vsibench", data=data, frames=2, max_new_tokens=2, out=tmp_path / "out")
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"3 of 6 questions.*40000001\.mp4 is missing"):
        patch.setattr(checkpoint, "load", None)
        script("evaluate run", **flags)
    for content in (None, whole[:300]):
        if content:
            clip.write_bytes(content)
        result = results(script("evaluate run", max_skipped=0.5, **flags))
        assert result["partial"] and result["count"] == 3 and list(result["skipped"]) == ["3", "4", "5"]
        assert "PARTIAL" in capsys.readouterr().out
    clip.write_bytes(whole)
    before = replies(script("evaluate run", **flags))
    assert len(before) == 6 and not results(tmp_path / "out")["partial"]
    write_video(clip, 9)  # another clip under the same name
    after = replies(script("evaluate run", **flags))
    assert after[:3] == before[:3] and after[3:] != before[3:]


def test_without_data_a_benchmark_is_downloaded_and_its_revision_recorded(hub_files, tmp_path, monkeypatch, capsys):
    snapshot, asked = shutil.copytree(hub_files["mindcube"], tmp_path / "0123abc"), []
    monkeypatch.setattr(
        weights.huggingface_hub, "snapshot_download", lambda name, **options: asked.append((name, options)) or snapshot
    )
    predictions = [
        {"id": name, "prediction": text}
        for name, text in (("among_1", "B"), ("aroundnew_2", "A"), ("translation_3", "B"))
    ]
    flags = dict(benchmark="mindcube", split="full", predictions=write_rows(tmp_path / "p.jsonl", predictions))
    result = results(script("evaluate score", out=tmp_path / "out", **flags))
    assert asked == [("MLL-Lab/MindCube", dict(repo_type="dataset", revision=None, allow_patterns=["data.zip"]))]
    assert (result["revision"], result["overall"], list(result["tasks"])) == (
        "0123abc",
        50,
        ["among", "around", "translation"],
    )
    assert result["chance"] == pytest.approx(100 / 3) and "training items" in capsys.readouterr().err


def test_an_ambiguous_answer_in_a_users_file_is_refused(tmp_path):
    for options, answer in ((["left", "right"], 1), (["B", "A"], "A")):
        path = write_rows(
            tmp_path / "q.jsonl", [{"media": "a.png", "question": "?", "options": options, "answer": answer}]
        )
        with pytest.raises(UserError, match=r"q\.jsonl:1: .*exactly one option"):
            benchmarks.read(benchmarks.BENCHMARKS["custom"], path, "test")


def test_ask_answers_each_question_as_it_would_alone(models, hub_files, capsys):
    def ask(*questions):
        clip = hub_files["custom"].parent / "clips/a.mp4"
        evaluate.main(
            [
                "ask",
                f"--model={models['qwen25']}",
                "--device=cpu",
                "--max-new-tokens=4",
                "--media",
                str(clip),
                *questions,
            ]
        )
        return capsys.readouterr().out

    assert ask("How far is it?", "Is the cube red?") == ask("How far is it?") + "\n" + ask("Is the cube red?")
