"""Studies and predictions on the outputs of the authors' code: tiles, features and splits."""

import dataclasses
import shutil

import numpy as np
import pandas as pd
import pytest
import scipy.io
from PIL import Image

import dcmil_jax
from dcmil_jax import InputError
from dcmil_jax.commands.command_inputs import open_source, read_clinical
from dcmil_jax.commands.run import prepare_study
from dcmil_jax.commands.settings import create_settings
from dcmil_jax.encoders.interface import EncoderState
from dcmil_jax.pipeline.saved_model import save_model
from dcmil_jax.pipeline.trained_model import TrainedEncoders, TrainedModel
from dcmil_jax.tiles import store
from dcmil_jax.tiles.spec import SlideTiles, Tile, TileSpec
from dcmil_jax.upstream_formats.tile_directories import UPSTREAM_TILE_SPEC

PATIENT_IDS = [f"TCGA-AA-{index:04}" for index in range(24)]
SLIDE_IDS = [f"{patient_id}-01Z-00-DX1" for patient_id in PATIENT_IDS]
TILE_SIZES = {"5x": 128, "10X": 256, "20X": 512}
CLINICAL_TABLE = pd.DataFrame(
    {"patient_id": PATIENT_IDS, "time_days": 200 + 90 * np.arange(24), "event": 1}
)
TEST_IDS_BY_FOLD = {1: PATIENT_IDS[0::3], 2: PATIENT_IDS[1::3], 10: PATIENT_IDS[2::3]}


class MeanColorEncoder:
    """A frozen encoder that needs no compilation."""

    fingerprint = "mean color"

    def __init__(self, options):
        self.tile_spec = options.tile_spec

    def encode_batch(self, pixels):
        return np.asarray(pixels[0]).mean((1, 2), dtype=np.float32)

    def get_description(self):
        return "Each tile was represented by its mean color."


def create_encoder_model(tile_spec):
    state = EncoderState(fingerprint=MeanColorEncoder.fingerprint, arrays={"unused": np.zeros(1)})
    name = f"{__name__}:MeanColorEncoder"
    encoders = TrainedEncoders(name=name, tile_spec=tile_spec, states={None: state})
    return TrainedModel(encoders=encoders, survival=None, requested_encoder=MeanColorEncoder)


def write_tile_directories(directory, slide_id, tile_count):
    for name, size_px in TILE_SIZES.items():
        (directory / name / slide_id).mkdir(parents=True)
        for tile_id in range(1, tile_count + 1):
            image = Image.new(
                "RGB", (size_px, size_px), (20 * tile_id, 90, 10 * SLIDE_IDS.index(slide_id))
            )
            image.save(directory / name / slide_id / f"{tile_id}.jpg")


@pytest.fixture(scope="module")
def tile_directory(tmp_path_factory):
    """Slide 0 has two tiles and their locations, slide 3 has no tile, and the others have one."""
    directory = tmp_path_factory.mktemp("upstream_tiles")
    for index, slide_id in enumerate(SLIDE_IDS):
        write_tile_directories(directory, slide_id, tile_count={0: 2, 3: 0}.get(index, 1))
    (directory / "location").mkdir()
    scipy.io.savemat(directory / "location" / f"{SLIDE_IDS[0]}.mat", {"location": [[0, 1], [1, 0]]})
    return directory


def prepare_inputs(clinical=CLINICAL_TABLE, **flags):
    settings = create_settings("run", {"clinical": clinical, **flags})
    return prepare_study(settings, read_clinical(settings))


def get_tile_flags(tile_directory, output_directory):
    return {
        "tiles": tile_directory,
        "tile_features": MeanColorEncoder,
        "magnifications": 2,
        "folds": 2,
        "feed": "threads",
        "encode_batch_size": 8,
        "out": output_directory,
    }


@pytest.mark.parametrize("has_gdc_names", [False, True])
def test_study_matches_slides_by_barcode_and_excludes_empty_slides(
    tile_directory, tmp_path, has_gdc_names
):
    clinical = CLINICAL_TABLE
    if has_gdc_names:
        clinical = clinical.assign(slide_id=[f"{slide_id}.0F3E-11.svs" for slide_id in SLIDE_IDS])
    inputs = prepare_inputs(clinical, **get_tile_flags(tile_directory, tmp_path))
    assert len(inputs.splits.patients) == 23
    assert inputs.splits.slides_by_patient[PATIENT_IDS[5]] == [SLIDE_IDS[5]]
    assert [PATIENT_IDS[3], SLIDE_IDS[3], "no tiles"] in inputs.splits.excluded.to_numpy().tolist()
    assert inputs.tiles.spec.names == ("10x", "20x")


def test_features_have_micrometre_coordinates_only_if_tiles_have_locations(
    tile_directory, tmp_path
):
    feature_files = prepare_inputs(**get_tile_flags(tile_directory, tmp_path)).feature_sets[0].files
    coordinates = feature_files[SLIDE_IDS[0]].read_coordinates()
    assert (coordinates.unit, coordinates.tile_side) == ("um", 256)
    assert coordinates.xy.tolist() == [[256, 0], [0, 256]]
    assert feature_files[SLIDE_IDS[1]].read_coordinates() is None


def test_encode_can_be_rerun_in_a_directory_with_converted_tiles(tile_directory, tmp_path):
    save_model(create_encoder_model(UPSTREAM_TILE_SPEC), tmp_path / "model")
    flags = {"tile_features": MeanColorEncoder, "feed": "threads", "encode_batch_size": 8}
    for _ in range(2):
        result = dcmil_jax.encode(
            model_dir=tmp_path / "model", tiles=tile_directory, out=tmp_path / "out", **flags
        )
        assert len(result.files[None]) == 23


def open_model_source(tile_spec, directory, **flags):
    """Opens `--tiles` or `--slides` for a model whose encoder takes `tile_spec`."""
    settings = create_settings(
        "encode", {"model_dir": directory, "out": directory / "out", **flags}
    )
    source, _ = open_source(create_encoder_model(tile_spec), settings)
    return source


def write_store_file(path, tile_spec):
    tiles = iter([Tile(0, 0, (b"unread",) * tile_spec.magnifications)])
    slide = SlideTiles(slide_id=path.stem, tile_side_level0=512, tiles=tiles)
    store.write_slide(path, slide, tile_spec, source_key="", metadata={})


def test_model_of_upstream_tiles_requires_the_reference_image_for_slides(tile_directory, tmp_path):
    slide_path, image_path = tmp_path / "a.svs", tile_directory / "5x" / SLIDE_IDS[0] / "1.jpg"
    slide_path.touch()
    with pytest.raises(InputError, match="that image with --reference_image"):
        open_model_source(UPSTREAM_TILE_SPEC, tmp_path, slides=slide_path)
    source = open_model_source(
        UPSTREAM_TILE_SPEC, tmp_path, slides=slide_path, reference_image=image_path
    )
    assert source.slide_ids == ["a"]


def test_model_of_upstream_tiles_requires_a_histogram_matched_store(tmp_path):
    path = tmp_path / "a.arrow"
    write_store_file(path, TileSpec())
    with pytest.raises(InputError, match="Tile the slides with --reference_image"):
        open_model_source(UPSTREAM_TILE_SPEC, tmp_path, tiles=path)
    write_store_file(path, TileSpec(histogram=(tuple(range(256)),) * 3))
    assert open_model_source(UPSTREAM_TILE_SPEC, tmp_path, tiles=path).slide_ids == ["a"]


@pytest.mark.parametrize(
    ("tile_spec", "message"),
    [
        (TileSpec(), "histogram matching, which the model was not trained on"),
        (
            dataclasses.replace(UPSTREAM_TILE_SPEC, tile_px=256),
            "--tile_px=512, and the model needs 256",
        ),
    ],
)
def test_other_models_reject_upstream_tiles_before_conversion(
    tile_directory, tmp_path, tile_spec, message
):
    with pytest.raises(InputError, match=message):
        open_model_source(tile_spec, tmp_path, tiles=tile_directory)
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    """Each fold's workbook, and features whose integer part is the fold's index."""
    torch = pytest.importorskip("torch")
    directory = tmp_path_factory.mktemp("upstream_study")
    (directory / "splits").mkdir()
    for fold, test_ids in TEST_IDS_BY_FOLD.items():
        fold_directory = directory / "features" / f"inst_fold_{fold}"
        fold_directory.mkdir(parents=True)
        for index, patient_id in enumerate(PATIENT_IDS):
            torch.save(
                torch.full((3, 770), fold + index / 100), fold_directory / f"{patient_id}.pt"
            )
        ids_by_sheet = {"train": sorted(set(PATIENT_IDS) - set(test_ids)), "test": test_ids}
        with pd.ExcelWriter(directory / "splits" / f"data_{fold}.xlsx") as workbook:
            for sheet_name, patient_ids in ids_by_sheet.items():
                rows = [(patient_id, "'--", -1, 2) for patient_id in patient_ids]
                pd.DataFrame(rows).to_excel(workbook, sheet_name=sheet_name)
    for name in ("fold_2_copy", "renumbered/inst_fold_0", "renumbered/inst_fold_1"):
        shutil.copytree(directory / "features" / "inst_fold_2", directory / name)
    return directory


@pytest.mark.parametrize(
    ("features", "splits", "folds"),
    [
        ("features", "splits", (1, 2, 10)),
        ("features", "splits/data_10.xlsx", (10,)),
        ("features/inst_fold_2", "splits/data_2.xlsx", (2,)),
        ("fold_2_copy", "splits/data_2.xlsx", (2,)),
    ],
)
def test_each_workbook_is_paired_with_the_features_of_its_fold(
    study_directory, features, splits, folds
):
    inputs = prepare_inputs(features=study_directory / features, splits=study_directory / splits)
    test_ids_by_fold = {fold.index: list(fold.test) for fold in inputs.splits.folds}
    assert test_ids_by_fold == {fold: TEST_IDS_BY_FOLD[fold] for fold in folds}
    for fold in folds:
        bag = inputs.feature_sets[fold].files[PATIENT_IDS[0]].read()
        np.testing.assert_array_equal(bag, np.full((3, 768), fold))


@pytest.mark.parametrize(
    ("features", "splits"),
    [
        ("fold_2_copy", None),
        ("fold_2_copy", "splits"),
        ("features", None),
        ("renumbered", "splits"),
        ("features/inst_fold_2", "splits"),
        ("features/inst_fold_2", "splits/data_1.xlsx"),
    ],
)
def test_upstream_features_are_rejected_under_other_folds(study_directory, features, splits):
    splits_path = study_directory / splits if splits else None
    with pytest.raises(InputError, match="fitted to one fold's outcomes"):
        prepare_inputs(features=study_directory / features, splits=splits_path)


def test_upstream_features_are_rejected_under_a_splits_csv(study_directory, tmp_path):
    dcmil_jax.cohort(clinical=CLINICAL_TABLE, folds=2, out=tmp_path)
    with pytest.raises(InputError, match=r"authors' data_K\.xlsx splits"):
        prepare_inputs(features=study_directory / "features", splits=tmp_path / "splits.csv")
