import json

import huggingface_hub
import jax
import numpy as np
import pandas as pd
import pytest

import dcmil_jax
from dcmil_jax import InputError
from dcmil_jax.bags.feature_files import FeatureFile
from dcmil_jax.commands.stage_costs import count_branch_flops
from dcmil_jax.models.branch import Branch
from dcmil_jax.pipeline import input_sizes
from tests.commands.fixtures import FEATURE_FLAGS, SLIDE_FLAGS, write_feature_cohort


@pytest.fixture(autouse=True)
def short_measurement(monkeypatch):
    monkeypatch.setattr("dcmil_jax.commands.planning._DRY_RUN_MEASUREMENT_SECONDS", 0)


def get_stages(**flags):
    return {stage.name: stage for stage in dcmil_jax.run(dry_run=True, **flags).stages}


def list_files(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


def test_a_dry_run_reads_no_features_and_writes_nothing(feature_inputs, tmp_path, monkeypatch):
    monkeypatch.delattr(FeatureFile, "read")
    plan = dcmil_jax.run(**feature_inputs, **FEATURE_FLAGS, out=tmp_path / "out", dry_run=True)
    assert not list(tmp_path.iterdir())
    assert "6 runs x 12 epochs" in str(plan) and "6 runs x 384 instances" in str(plan)
    assert 0 < plan.seconds < dcmil_jax.run(**feature_inputs, out=tmp_path, dry_run=True).seconds


def test_a_dry_run_raises_the_errors_in_headers_and_in_the_output_directory(tmp_path):
    flags = write_feature_cohort(tmp_path) | {"out": tmp_path / "out", "dry_run": True}
    np.save(tmp_path / "features" / "p001.npy", np.zeros((4, 5)))
    with pytest.raises(InputError, match="1 of 96 feature files have 5 columns"):
        dcmil_jax.run(**flags)
    (tmp_path / "out" / "model").mkdir(parents=True)
    with pytest.raises(InputError, match="not written by dcmil"):
        dcmil_jax.run(**flags)


def test_the_plan_counts_tiles_and_subtracts_finished_work(slide_inputs, slide_study, tmp_path):
    flags = slide_inputs | SLIDE_FLAGS
    plan = dcmil_jax.run(**flags, out=tmp_path, dry_run=True)
    tile_count = pd.read_csv(slide_study.out / "slides.csv")["tiles"].sum()
    assert int(plan.stages[0].work.split()[0]) == pytest.approx(tile_count, rel=0.3)
    assert "Excluded" in str(plan) and all(stage.seconds > 0 for stage in plan.stages)

    files = list_files(slide_study.out)
    stages = get_stages(**flags | {"encoder_epochs": (2, 2, 3)}, out=slide_study.out)
    assert stages["Tiling"].work.startswith("0 new tiles")
    is_pending = [stages[f"Curriculum I, branch {number}"].seconds > 0 for number in (1, 2, 3)]
    assert is_pending == [False, False, True]
    assert list_files(slide_study.out) == files


def test_the_plan_of_a_frozen_encoder_downloads_nothing(
    slide_inputs, slide_study, tmp_path, monkeypatch
):
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", None)
    flags = {"clinical": slide_inputs["clinical"], "tiles": slide_study.out, "folds": 2}
    small_stages, large_stages = (
        get_stages(**flags, out=tmp_path, tile_features=name) for name in ("resnet18", "resnet50")
    )
    assert "Tiling" not in small_stages
    assert large_stages["Encoding"].disk_bytes == 4 * small_stages["Encoding"].disk_bytes
    assert large_stages["Encoding"].seconds > small_stages["Encoding"].seconds


def test_unknown_counts_are_proportional_to_file_sizes():
    counts = input_sizes._extrapolate_counts({"a": 1, "b": 5}, {"a": 100, "b": 200, "c": 400})
    assert counts == {"a": 1, "b": 5, "c": 8}


def test_the_operation_count_matches_the_convolutions_of_a_branch():
    pixels = np.zeros((1, 16, 16, 3), np.uint8)
    branch = Branch(branch_index=2, width=8)
    parameters = jax.eval_shape(branch.init, jax.random.key(0), pixels)["params"]
    strides = {"stem": 2, "stage1": 4, "stage2": 8}
    expected_count = sum(
        2 * kernel.size / strides.get(name, 16) ** 2
        for name in branch.layer_names
        for kernel in jax.tree.leaves(parameters[name])
        if kernel.ndim == 4
    )
    assert count_branch_flops(8, 2) == pytest.approx(expected_count, rel=1e-3)


def test_a_study_logs_its_curves_and_does_not_record_dry_run(slide_study):
    assert "dry_run" not in json.loads((slide_study.out / "config.json").read_bytes())["settings"]
    run_count = slide_study.curves.groupby(["stage", "fold", "member"]).ngroups
    assert len(list(slide_study.out.glob("tensorboard/*/events.*"))) == run_count == 8
