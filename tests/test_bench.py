"""The benchmark's code at toy sizes: its baselines agree with the scripts. No time is asserted."""

import json

import pytest

from bench import gpu_check, random_models, report, run, timing
from helpers import ROOT, python


@pytest.mark.slow
def test_every_row_runs_and_agrees_with_its_baseline(tmp_path):
    parts = [part for part in run.PARTS if part not in {"scaling", *run.PEERS}]
    run.main(["--tiny", "--in-process", "--out", str(tmp_path), "--parts", *parts])
    results = json.loads((tmp_path / "tiny.json").read_text())
    assert results["rows"].keys() == (report.ROWS | report.GROWTH).keys() - run.PEERS.keys()
    assert len(report.speed_table(results["rows"])) == 1 + len(report.ROWS.keys() - run.PEERS.keys())
    assert len(report.growth_table(results["rows"])) == 1 + len(report.GROWTH)


def test_outputs_that_differ_give_no_row():
    watch = timing.Watch([1.0])
    for wrong in (1.1, float("nan")):
        with pytest.raises(AssertionError, match="differ"):
            timing.row(watch, watch, timing.difference([2.0, wrong], [2.0, 1.0]), 0.05)


@pytest.mark.parametrize("name", ["qwen25-3B", "qwen25-7B", "qwen35"])
def test_the_full_size_models_fit_the_small_processors(name):
    config, processor = random_models.full_config(name), random_models.tiny.FAMILIES[name.partition("-")[0]]()[1]
    assert (config.image_token_id, config.video_token_id) == (processor.image_token_id, processor.video_token_id)
    assert config.vision_config.patch_size == processor.image_processor.patch_size


@pytest.mark.parametrize("setting", ["cpu", "gpu"])
def test_the_docs_show_the_recorded_figures(setting):
    path = ROOT / f"bench/results/{setting}.json"
    table = report.markdown(setting, json.loads(path.read_text()) if path.exists() else {})
    assert f"<!-- {setting} -->\n{table}<!-- end -->" in (ROOT / "docs/speed.md").read_text(encoding="utf-8")


def test_the_gpu_check_records_each_part_and_resumes(tmp_path, monkeypatch):
    def logging(name, then=""):
        return ["-c", f"import os; open({str(tmp_path / 'ran')!r}, 'a').write('{name} '); {then}"]

    parts = {
        "good": logging("good", "assert os.environ['HF_HUB_OFFLINE'] == '1'"),
        "bad": logging("bad", "1 / 0"),
        "last": logging("last"),
    }
    machine = {"hardware": "a GPU", "versions": {}}
    path = tmp_path / "results.json"
    found = gpu_check.check(parts, machine, path, tmp_path, most=2)
    assert {name: part["outcome"] for name, part in found["parts"].items()} == {"good": "passed", "bad": "failed"}
    assert "ZeroDivisionError" in (tmp_path / "bad.log").read_text() and "| bad | failed |" in gpu_check.markdown(found)
    gpu_check.check(parts, machine, path, tmp_path)
    gpu_check.check(parts, machine | {"hardware": "another"}, path, tmp_path, most=1)
    assert (tmp_path / "ran").read_text().split() == ["good", "bad", "last", "bad", "good"]

    monkeypatch.setattr(gpu_check, "SECONDS", 0)
    assert gpu_check.run_part(["-c", "import signal; signal.pause()"], tmp_path / "log")["outcome"] == "timed out"


@pytest.mark.slow
def test_the_gpu_check_needs_neither_pyav_nor_deepspeed():
    code = (
        "import sys; sys.modules.update(av=None, deepspeed=None); from bench import gpu_check; gpu_check.main(['-h'])"
    )
    assert "--most" in python("-c", code).stdout


def test_the_gpu_checks_parts_exist_and_the_docs_show_its_results():
    for words in gpu_check.PARTS.values():
        if words[1] == "bench.run":
            assert run.parse_args(words[2:]).parts
        else:
            named = [word for word in words if word.startswith("tests/")]
            assert named and all((ROOT / name).is_file() for name in named)
    table = gpu_check.markdown(json.loads(gpu_check.RESULTS.read_text())) if gpu_check.RESULTS.exists() else ""
    assert f"<!-- gpu-check -->\n{table}<!-- end -->" in (ROOT / "docs/gpu.md").read_text(encoding="utf-8")
