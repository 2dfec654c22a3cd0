"""The benchmark's code at toy sizes: its baselines agree with the scripts. No time is asserted."""

import json

import pytest

from bench import random_models, report, run, timing
from helpers import ROOT


@pytest.mark.slow
def test_every_row_of_the_gpu_runs_and_agrees_with_its_baseline(tmp_path):
    parts = [part for part in run.PARTS if part != "scaling"]
    run.main(["--tiny", "--in-process", "--out", str(tmp_path), "--parts", *parts])
    results = json.loads((tmp_path / "tiny.json").read_text())
    assert results["rows"].keys() == report.ROWS.keys()
    assert len(report.speed_table("gpu", results["rows"])) == 1 + len(report.ROWS)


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
