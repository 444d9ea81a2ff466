"""`run`, `encode` and `predict` with Curriculum I."""

import json
import logging
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pandas as pd
import pytest

import dcmil_jax
from dcmil_jax import InputError, cli
from dcmil_jax.config import SlideConfig
from dcmil_jax.runtime import checkpoints, memory
from dcmil_jax.slides import tiling
from dcmil_jax.slides.discovery import find_slides
from dcmil_jax.slides.synthetic import draw_textures, write_slide
from dcmil_jax.slides.tiling import tile_slides
from dcmil_jax.tiles.spec import TileSpec
from tests.commands.fixtures import (
    SLIDE_FLAGS,
    assert_publishable,
    permute_outcomes,
    read_fold_risks,
)

PAPER_FLAGS = Path(__file__).parents[2] / "experiments" / "paper.flags"
EXCLUDED_PATIENTS = {"DEMO-001", "DEMO-002"}


@pytest.fixture(scope="module")
def store_flags(slide_study, slide_inputs):
    return SLIDE_FLAGS | {"clinical": slide_inputs["clinical"], "tiles": slide_study.out}


@pytest.fixture(scope="module")
def encoded_directory(slide_study, tmp_path_factory):
    flags = {"model_dir": slide_study.out, "tiles": slide_study.out, "feed": "threads"}
    return dcmil_jax.encode(**flags, out=tmp_path_factory.mktemp("encoded")).directory


def load_encoder_arrays(directory):
    return [state.arrays for state in dcmil_jax.load_model(directory).encoders.states.values()]


def get_modification_times(directory, pattern):
    return {path: path.stat().st_mtime_ns for path in directory.glob(pattern)}


def test_every_patient_is_scored_or_excluded_with_a_reason(slide_study):
    excluded = pd.read_csv(slide_study.out / "excluded.csv")
    assert set(excluded["patient_id"]) == EXCLUDED_PATIENTS
    assert excluded["slide_id"].nunique() == 2
    assert excluded["reason"].notna().all()
    assert np.isfinite(slide_study.predictions["risk"]).sum() == 22
    assert set(slide_study.curves["stage"]) == {"branch 1", "branch 2", "branch 3", "survival"}


def test_manifest_lists_exactly_the_written_outputs(slide_study):
    manifest = json.loads((slide_study.out / ".dcmil.json").read_bytes())
    assert set(manifest) == {path.name for path in slide_study.out.glob("[!.]*")}


def test_config_records_the_hardware(slide_study):
    assert json.loads((slide_study.out / "config.json").read_bytes())["hardware"] == {
        "platform": "cpu",
        "device": "cpu",
        "device_count": 1,
        "precision": "float32",
        "feed": "threads",
    }


@pytest.mark.parametrize("flag", ["slides", "tiles", "features"])
def test_every_input_kind_reproduces_the_risks_of_the_study(
    slide_study, slide_inputs, encoded_directory, tmp_path, flag
):
    paths = slide_inputs | {"tiles": slide_study.out, "features": encoded_directory}
    inputs = {name: paths[name] for name in ("clinical", flag)}
    result = dcmil_jax.predict(model_dir=slide_study.out, feed="threads", out=tmp_path, **inputs)
    expected = read_fold_risks(slide_study.out)
    np.testing.assert_allclose(read_fold_risks(tmp_path)[expected.index], expected, atol=2e-3)
    assert set(result.excluded["patient_id"]) >= EXCLUDED_PATIENTS


def test_loaded_model_requires_features_by_fold(slide_study):
    with pytest.raises(InputError, match=r"\{fold: bags\}"):
        dcmil_jax.load_model(slide_study.out).predict_risks([np.zeros((2, 24))])


def test_report_gives_each_branchs_held_out_auc(slide_study):
    summaries = slide_study.metrics["branch_auc"]
    assert list(summaries) == ["5x", "10x", "20x"]
    page = (slide_study.out / "report.html").read_text().partition("of the branch at")[2]
    assert all(f"{summary['mean']:.3f}" in page for summary in summaries.values())


def test_model_applies_its_stain_normalization_to_new_slides(slide_study, slide_inputs, tmp_path):
    flags = {"tile_px": 64, "tile_features": "pixels", "model": "ridge", "folds": 2}
    spec = TileSpec(tile_px=64, normalise_stain=True)
    tile_slides(find_slides(slide_inputs["slides"]), tmp_path / "store", spec, SlideConfig(), 1)
    flags |= {"clinical": slide_inputs["clinical"], "tiles": tmp_path / "store"}
    study = dcmil_jax.run(**flags, out=tmp_path / "study")
    assert "optical density was scaled" in (study.out / "report.html").read_text()
    flags = {"model_dir": study.out, "feed": "threads", "out": tmp_path / "new"}
    actual = read_fold_risks(dcmil_jax.predict(**flags, **slide_inputs).out)
    expected = study.predictions.set_index(["patient_id", "fold"])["risk"]
    np.testing.assert_allclose(actual[expected.index], expected, atol=2e-3)
    with pytest.raises(InputError, match="another stain normalization than the model needs"):
        dcmil_jax.predict(**flags, tiles=slide_study.out)


def test_encoded_features_keep_their_folds(
    slide_study, slide_inputs, encoded_directory, tmp_path, without_report
):
    splits = pd.read_csv(slide_study.out / "splits.csv")
    splits.assign(fold=1 - splits["fold"]).to_csv(tmp_path / "swapped.csv", index=False)
    flags = {"clinical": slide_inputs["clinical"], "features": encoded_directory}
    flags |= {"epochs": 2, "rotations": 1, "out": tmp_path}
    for conflict in ({"folds": 3}, {"protocol": "paper"}, {"splits": tmp_path / "swapped.csv"}):
        with pytest.raises(InputError, match="would leak"):
            dcmil_jax.run(**flags, **conflict)
    dcmil_jax.run(**flags, seed=9)
    assert pd.read_csv(tmp_path / "splits.csv").equals(splits)


def test_features_of_a_model_without_its_patient_ids_cannot_form_a_study(
    slide_study, slide_inputs, tmp_path
):
    model_directory = shutil.copytree(slide_study.out / "model", tmp_path / "model")
    flags = {"model_dir": model_directory, "tiles": slide_study.out, "feed": "threads"}
    with pytest.raises(InputError, match=r"without its model_patients\.json"):
        dcmil_jax.run(
            clinical=slide_inputs["clinical"],
            features=dcmil_jax.encode(**flags, out=tmp_path / "encoded").directory,
            splits=slide_study.out / "splits.csv",
            out=tmp_path / "out",
        )


def test_copied_features_stay_in_their_fold(
    slide_study, slide_inputs, encoded_directory, tmp_path, without_report
):
    copied_directory = shutil.copytree(encoded_directory / "fold_1", tmp_path / "copied")
    flags = {"clinical": slide_inputs["clinical"], "features": copied_directory}
    flags |= {"epochs": 2, "rotations": 1, "out": tmp_path / "out"}
    expected_ids = slide_study.predictions.query("fold == 1")["patient_id"]
    assert list(dcmil_jax.run(**flags).predictions["patient_id"]) == list(expected_ids)
    shutil.copy(next((encoded_directory / "fold_0").iterdir()), copied_directory)
    with pytest.raises(InputError, match="another encoder"):
        dcmil_jax.run(**flags)


def test_encode_reuses_up_to_date_files(slide_study, encoded_directory):
    expected = get_modification_times(encoded_directory, "*/*.h5")
    dcmil_jax.encode(model_dir=slide_study.out, tiles=slide_study.out, out=encoded_directory.parent)
    assert get_modification_times(encoded_directory, "*/*.h5") == expected != {}


def test_fresh_copies_and_norefit_classifier_reuse_tiles_encoders_and_features(
    slide_study, slide_inputs, tmp_path, without_report, caplog
):
    directory = shutil.copytree(slide_study.out, tmp_path / "study", copy_function=shutil.copy)
    slides = shutil.copytree(slide_inputs["slides"], tmp_path / "slides", copy_function=shutil.copy)
    patterns = ("work/*/*", "tiles/*")
    expected = [get_modification_times(directory, pattern) for pattern in patterns]
    flags = slide_inputs | SLIDE_FLAGS | {"slides": slides, "out": directory}
    with caplog.at_level(logging.INFO, "dcmil_jax"):
        dcmil_jax.run(**flags, refit_classifier=False)
    assert [get_modification_times(directory, pattern) for pattern in patterns] == expected
    assert caplog.text.count("Reused") >= 2
    assert "24 of 24 slides are already encoded" in caplog.text
    kernels = [
        load_encoder_arrays(path)[0][-1]["params"]["classifier"]["kernel"]
        for path in (directory, slide_study.out)
    ]
    assert not np.allclose(*kernels)


def test_fold_encoder_and_risks_are_independent_of_its_test_outcomes(
    slide_study, store_flags, tmp_path, without_report
):
    expected = slide_study.predictions
    is_test = expected["fold"] == 0
    clinical = permute_outcomes(store_flags["clinical"], expected["patient_id"][is_test])
    flags = store_flags | {"clinical": clinical, "splits": slide_study.out / "splits.csv"}
    actual = dcmil_jax.run(**flags, out=tmp_path).predictions
    np.testing.assert_array_equal(actual["risk"][is_test], expected["risk"][is_test])
    assert not np.allclose(actual["risk"][~is_test], expected["risk"][~is_test])


def test_streamed_and_interrupted_run_gives_identical_weights(
    slide_study, store_flags, tmp_path, monkeypatch, without_report
):
    flags = store_flags | {"cache_gb": 1e-3, "feed": "auto", "out": tmp_path}
    save = checkpoints.CheckpointManager.save

    def save_and_interrupt(manager, completed_count, state):
        save(manager, completed_count, state)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoints, "SAVE_INTERVAL_SECONDS", 0)
        patch.setattr(checkpoints.CheckpointManager, "save", save_and_interrupt)
        dcmil_jax.run(**flags)
    dcmil_jax.run(**flags)
    arrays = map(load_encoder_arrays, (tmp_path, slide_study.out))
    jax.tree.map(np.testing.assert_array_equal, *arrays)


def test_paper_flags_train_both_curriculums(store_flags, tmp_path, without_report):
    overrides = [f"--{name}={value}" for name, value in store_flags.items()]
    cli.main(["run", f"--flagfile={PAPER_FLAGS}", *overrides, f"--out={tmp_path}"])
    assert np.isfinite(pd.read_csv(tmp_path / "predictions.csv")["risk"]).sum() == 22
    # `--train_whole_module` trains the stem in branch 2, and branch 3 freezes it.
    stems = [
        branch["params"]["stem"]["conv1"]["kernel"] for branch in load_encoder_arrays(tmp_path)[0]
    ]
    assert 0 < np.abs(stems[1] - stems[0]).max() < 1e-3
    np.testing.assert_array_equal(stems[2], stems[1])


def start_study_process(flags):
    script = "import sys; sys.modules['sksurv'] = None; from dcmil_jax.cli import main; main()"
    arguments = [f"--{name}={value}" for name, value in flags.items()]
    return subprocess.Popen(
        [sys.executable, "-c", script, "run", *arguments],
        stderr=subprocess.PIPE,
        text=True,
    )


def test_two_processes_match_one(store_flags, tmp_path, without_report):
    # Adam normalizes gradients, so at the default rate it would amplify rounding errors.
    flags = store_flags | {"magnifications": 2, "encoder_learning_rate": 1e-5}
    flags |= {"learning_rate": 1e-6, "encoder_epochs": 1, "epochs": 1}
    expected = dcmil_jax.run(**flags, out=tmp_path / "expected")
    with socket.create_server(("127.0.0.1", 0)) as server:
        coordinator = f"127.0.0.1:{server.getsockname()[1]}"
    # This cache holds the coarse tiles, so the fine ones are streamed.
    flags |= {"coordinator": coordinator, "processes": 2, "cache_gb": 2e-3, "out": tmp_path / "two"}
    processes = [start_study_process(flags | {"process_index": index}) for index in range(2)]
    try:
        for process in processes:
            _, stderr = process.communicate(timeout=600)
            assert process.returncode == 0, stderr[-3000:]
    finally:
        for process in processes:
            process.kill()
    losses = pd.read_csv(flags["out"] / "curves.csv")["train_loss"]
    np.testing.assert_allclose(losses, expected.curves["train_loss"], atol=2e-3)
    risks = pd.read_csv(flags["out"] / "predictions.csv")["risk"]
    np.testing.assert_allclose(risks, expected.predictions["risk"], atol=0.05)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tile_px": 128}, "tiled with --tile_px=64"),
        ({"horizon_years": 30}, "needs both risk labels"),
        ({"folds": 20}, "Too few events"),
        ({"regions": "."}, "--regions applies when slides are tiled"),
        ({"encoder_learning_rate": 1e30}, r"branch 1, fold \d: .* not finite"),
    ],
)
def test_impossible_flags_raise_an_input_error(store_flags, tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        dcmil_jax.run(**store_flags | flags, out=tmp_path)


def test_cpu_fallback_stops_a_study_on_slides(slide_inputs, unused_gpu, tmp_path):
    with pytest.raises(InputError, match=r"Tesla T4.*JAX_PLATFORMS=cpu"):
        dcmil_jax.run(**slide_inputs, **SLIDE_FLAGS, out=tmp_path / "study")
    assert not (tmp_path / "study").exists()


def test_oversized_step_is_rejected_before_tiling_and_the_suggested_size_fits(
    slide_inputs, tmp_path, monkeypatch, without_report
):
    monkeypatch.setattr(memory, "get_usable_device_bytes", lambda: 10**7)
    flags = slide_inputs | SLIDE_FLAGS | {"magnifications": 1, "out": tmp_path}
    with pytest.raises(InputError, match="would fit") as error:
        dcmil_jax.run(**flags | {"encoder_batch_size": 64})
    assert not (tmp_path / "tiles").exists()
    batch_size = re.search(r"--encoder_batch_size=(\d+)", str(error.value))[1]
    # The run passes the memory check, and stops when it starts tiling.
    monkeypatch.setattr(tiling, "tile_slides", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        dcmil_jax.run(**flags | {"encoder_batch_size": batch_size})


def test_tile_file_that_is_not_in_slides_csv_is_rejected(slide_study, store_flags, tmp_path):
    shutil.copytree(slide_study.out / "tiles", tmp_path / "tiles")
    pd.read_csv(slide_study.out / "slides.csv")[:-1].to_csv(tmp_path / "slides.csv", index=False)
    with pytest.raises(InputError, match=r"1 of \d+ tile files are not in the slides\.csv"):
        dcmil_jax.run(**store_flags | {"tiles": tmp_path}, out=tmp_path / "out")


def test_study_without_encoder_training_does_not_replace_trained_encoders(
    slide_study, slide_inputs, encoded_directory
):
    feature_flags = {"clinical": slide_inputs["clinical"], "features": encoded_directory}
    for flags in (feature_flags, slide_inputs | {"tile_features": "pixels"}):
        with pytest.raises(InputError, match="holds trained encoders"):
            dcmil_jax.run(**flags, out=slide_study.out)


def test_model_and_report_hold_no_id_path_or_event_day(slide_study, slide_inputs):
    assert_publishable(slide_study, ["DEMO-", str(slide_inputs["slides"].parent)])


def test_published_model_recognizes_training_slides_by_content(slide_study, slide_inputs, tmp_path):
    model_directory = shutil.copytree(slide_study.out / "model", tmp_path / "model")
    (tmp_path / "slides").mkdir()
    shutil.copy(slide_inputs["slides"] / "DEMO-003.svs", tmp_path / "slides" / "renamed.svs")
    flags = {"model_dir": model_directory, "slides": tmp_path / "slides", "feed": "threads"}
    (row,) = dcmil_jax.explain(**flags, out=tmp_path / "out").slides.itertuples()
    expected = slide_study.predictions.set_index("patient_id").loc["DEMO-003"]
    assert (row.basis, row.folds) == ("held out", str(expected["fold"]))

    rgb = np.full((320, 384, 3), 244, np.uint8)
    rgb[64:128, 64:128] = draw_textures(np.random.default_rng(0), 64)[1]
    write_slide(tmp_path / "slides" / "speck.svs", rgb, 0.5)
    table = dcmil_jax.predict(**flags, out=tmp_path / "new").predictions.set_index("patient_id")
    assert table["seen_in_training"].isna().tolist() == [False, True]
    assert table.loc["speck", ["tiles", "risk_group"]].tolist() == [1, ""]
    assert table.loc["renamed", "risk_group"] in ("low", "high")
    assert {path.stem for path in (tmp_path / "new" / "qc").iterdir()} == {"renamed", "speck"}


def test_model_of_regions_requires_regions(slide_study, slide_inputs, tmp_path):
    rectangle = [[[0, 0], [256, 0], [256, 640], [0, 640], [0, 0]]]
    (tmp_path / "regions").mkdir()
    for path in slide_inputs["slides"].iterdir():
        geometry = {"type": "Polygon", "coordinates": rectangle}
        feature = {"type": "Feature", "geometry": geometry, "properties": {}}
        (tmp_path / "regions" / f"{path.stem}.geojson").write_text(json.dumps(feature))
    flags = {"tile_px": 64, "tile_features": "pixels", "model": "ridge", "folds": 2}
    flags |= slide_inputs | {"feed": "threads", "out": tmp_path / "study"}
    dcmil_jax.run(**flags, regions=tmp_path / "regions")
    with pytest.raises(InputError, match="--regions"):
        dcmil_jax.run(**flags)
    flags = {"model_dir": tmp_path / "study", "feed": "threads", "out": tmp_path / "new"}
    slides = slide_inputs["slides"]
    for command, inputs in [
        (dcmil_jax.predict, {"slides": slides}),
        (dcmil_jax.predict, {"tiles": slide_study.out}),
        (dcmil_jax.explain, {"slides": slides}),
    ]:
        with pytest.raises(InputError, match="trained on --regions"):
            command(**flags, **inputs)
    assert len(dcmil_jax.predict(**flags, slides=slides, regions=tmp_path / "regions").predictions)
