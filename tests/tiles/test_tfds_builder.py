import dataclasses
import pickle

import cv2
import numpy as np
import pandas as pd
import pytest

from dcmil_jax.clinical.cohort import read_cohort, write_cohort
from dcmil_jax.clinical.splits import create_folds, create_split_table
from dcmil_jax.config import CohortConfig, SplitConfig
from dcmil_jax.errors import InputError
from dcmil_jax.runtime import files
from dcmil_jax.tiles import store
from dcmil_jax.tiles.spec import SlideTiles, Tile, TileSpec

pytest.importorskip("tensorflow")
tfds = pytest.importorskip("tensorflow_datasets")

from dcmil_jax.tiles import tfds_builder  # noqa: E402
from dcmil_jax.tiles.tfds_builder import DcmilBags, DcmilTiles  # noqa: E402

SPEC = TileSpec(tile_px=32, magnifications=2)
TILES_PER_SLIDE = 3
PATIENT_BY_SLIDE = {f"scan {index}": f"{index % 16:03}" for index in range(18)}


@pytest.fixture(autouse=True, scope="module")
def forbid_gcs_access():
    """Fails a test in which TFDS constructs a path in its public GCS bucket."""
    from tensorflow_datasets.core.utils import gcs_utils

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gcs_utils, "gcs_path", lambda *path: pytest.fail(f"TFDS requested {path}."))
        yield


def write_stored_slide(study_directory, slide_id, seed):
    rng = np.random.default_rng(seed)

    def create_jpeg(size_px):
        image = rng.integers(256, size=(size_px, size_px, 3), dtype=np.uint8)
        return cv2.imencode(".jpg", image)[1].tobytes()

    tiles = (
        Tile(32 * tile_index, 2**33 + seed, tuple(map(create_jpeg, SPEC.sizes_px)))
        for tile_index in range(TILES_PER_SLIDE)
    )
    slide = SlideTiles(slide_id=slide_id, tile_side_level0=32, tiles=tiles)
    path = study_directory / "tiles" / f"{slide_id}.arrow"
    store.write_slide(path, slide, SPEC, source_key="", metadata={})


def write_study(root):
    """Writes the outputs of `dcmil cohort` and a tile store.

    Patient n is followed for 100 (n + 1) days. Only patient 001 is censored.
    """
    clinical_path, study_directory = root / "clinical.csv", root / "study"
    rows = [
        (slide_id, patient_id, 100 * (int(patient_id) + 1), int(patient_id != "001"))
        for slide_id, patient_id in PATIENT_BY_SLIDE.items()
    ]
    table = pd.DataFrame(rows, columns=["slide_id", "patient_id", "time_days", "event"])
    files.write_csv(clinical_path, table)
    cohort = read_cohort(clinical_path, CohortConfig())
    folds, _ = create_folds(cohort.patients, SplitConfig(folds=2), None)
    write_cohort(study_directory, cohort.patients, cohort.excluded)
    files.write_csv(study_directory / "splits.csv", create_split_table(folds))
    flags = {"clinical": clinical_path, "folds": 2, **dataclasses.asdict(CohortConfig())}
    files.write_json(study_directory / "config.json", {"settings": flags})
    for seed, slide_id in enumerate([*PATIENT_BY_SLIDE, "unmatched"]):
        write_stored_slide(study_directory, slide_id, seed)
    return study_directory


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    return write_study(tmp_path_factory.mktemp("tfds"))


@pytest.fixture(scope="module")
def builder(study_directory):
    builder = DcmilTiles(study=study_directory)
    builder.download_and_prepare()
    return builder


def test_each_fold_and_role_yields_the_tiles_of_its_patients(study_directory, builder):
    assert builder.info.splits.total_num_examples == TILES_PER_SLIDE * len(PATIENT_BY_SLIDE)
    split_table = pd.read_csv(study_directory / "splits.csv", dtype={"patient_id": str})
    for (fold, role), rows in split_table.groupby(["fold", "role"]):
        examples = tfds.as_numpy(builder.as_dataset(fold=fold, role=role))
        expected_ids = [
            slide_id
            for slide_id, patient_id in PATIENT_BY_SLIDE.items()
            if patient_id in set(rows["patient_id"])
        ]
        actual_ids = [example["slide_id"].decode() for example in examples]
        assert sorted(actual_ids) == sorted(expected_ids * TILES_PER_SLIDE)


def test_examples_contain_stored_images_and_patient_outcome(study_directory, builder):
    jpegs_by_tile = {
        (slide.slide_id, tile.x, tile.y): tile.images
        for slide in store.open_store(study_directory)
        for tile in slide.stream_tiles().tiles
    }
    dataset = builder.as_dataset("all", decoders={"10x": tfds.decode.SkipDecoding()})
    examples = list(tfds.as_numpy(dataset))
    assert len(examples) == TILES_PER_SLIDE * len(PATIENT_BY_SLIDE)
    for example in examples:
        slide_id, patient_id = example["slide_id"].decode(), example["patient_id"].decode()
        jpeg_10x, jpeg_20x = jpegs_by_tile[slide_id, example["x"], example["y"]]
        assert example["10x"] == jpeg_10x
        expected_rgb = cv2.imdecode(np.frombuffer(jpeg_20x, np.uint8), cv2.IMREAD_COLOR_RGB)
        np.testing.assert_array_equal(example["20x"], expected_rgb)
        time_days = 100 * (int(patient_id) + 1)
        assert (patient_id, example["time_days"]) == (PATIENT_BY_SLIDE[slide_id], time_days)
        expected_outcome = (False, -1) if patient_id == "001" else (True, int(time_days <= 1095))
        assert (example["event"], example["label"]) == expected_outcome


def decode_stored_tiles(study_directory):
    """Returns the finest magnification's pixels by slide id and x."""
    return {
        (slide.slide_id, tile.x): cv2.imdecode(
            np.frombuffer(tile.images[-1], np.uint8), cv2.IMREAD_COLOR_RGB
        )
        for slide in store.open_store(study_directory)
        for tile in slide.stream_tiles().tiles
    }


def test_data_source_has_random_access_to_the_tiles_of_the_dataset(study_directory, builder):
    source = pickle.loads(pickle.dumps(builder.as_data_source(fold=1, role="test")))
    pixels, keys = decode_stored_tiles(study_directory), []
    for index in reversed(range(len(source))):
        keys.append((source[index]["slide_id"].decode(), source[index]["x"]))
        np.testing.assert_array_equal(source[index]["20x"], pixels[keys[-1]])
    examples = tfds.as_numpy(builder.as_dataset(fold=1, role="test"))
    assert sorted(keys) == sorted((item["slide_id"].decode(), item["x"]) for item in examples)


@pytest.mark.parametrize(("reader", "max_bag_size"), [("as_dataset", None), ("as_data_source", 4)])
def test_bag_has_the_tiles_of_all_slides_of_a_patient(study_directory, reader, max_bag_size):
    builder = DcmilBags(study=study_directory, max_bag_size=max_bag_size)
    if reader == "as_dataset":
        builder.download_and_prepare()
        bags = tfds.as_numpy(builder.as_dataset("all"))
    else:
        bags = builder.as_data_source("all")
    pixels, sizes = decode_stored_tiles(study_directory), {}
    for bag in bags:
        patient_id = bag["patient_id"].decode()
        slide_ids = np.array(builder.get_slide_ids(patient_id))[bag["slide_index"]]
        keys = list(zip(slide_ids, bag["x"], strict=True))
        np.testing.assert_array_equal(bag["20x"], [pixels[key] for key in keys])
        assert bag["10x"].shape == (*bag["y"].shape, 16, 16, 3)
        assert {PATIENT_BY_SLIDE[slide_id] for slide_id in slide_ids} == {patient_id}
        assert bag["time_days"] == 100 * (int(patient_id) + 1)
        sizes[patient_id] = len(set(keys))
    two_slide_sizes = dict.fromkeys(["000", "001"], max_bag_size or 2 * TILES_PER_SLIDE)
    assert sizes == dict.fromkeys(PATIENT_BY_SLIDE.values(), TILES_PER_SLIDE) | two_slide_sizes


def test_bag_beyond_the_record_limit_needs_max_bag_size(study_directory, monkeypatch):
    bytes_per_slide = store.open_store(study_directory)[0].byte_ranges[..., 1].sum()
    monkeypatch.setattr(tfds_builder, "_MAX_BAG_BYTES", 1.5 * bytes_per_slide)
    with pytest.raises(InputError, match=r"bag of 000 .* max_bag_size"):
        DcmilBags(study=study_directory)
    assert len({DcmilBags(study=study_directory, max_bag_size=n).data_dir for n in (2, 3)}) == 2


def test_unchanged_inputs_reuse_prepared_data(study_directory, builder):
    assert DcmilTiles(study=study_directory).is_prepared()
    assert pickle.loads(pickle.dumps(builder)).data_dir == builder.data_dir


def test_changed_tiles_outcomes_folds_or_matching_change_data_dir(tmp_path):
    study_directory = write_study(tmp_path)
    data_dirs = {DcmilTiles(study=study_directory).data_dir}
    write_stored_slide(study_directory, "scan 0", 99)
    data_dirs.add(DcmilTiles(study=study_directory).data_dir)
    for path, old_text, new_text in [
        (study_directory / "cohort.csv", "000,100", "000,101"),
        (study_directory / "splits.csv", "train", "test"),
        (tmp_path / "clinical.csv", "scan 17,001,200,0", "scan 17,002,300,1"),
    ]:
        path.write_text(path.read_text().replace(old_text, new_text, 1))
        data_dirs.add(DcmilTiles(study=study_directory).data_dir)
    assert len(data_dirs) == 5


@pytest.mark.parametrize(
    ("name", "key"),
    [("model_patients.json", "slides_by_patient"), ("model/model.json", "slides_of")],
)
def test_saved_model_replaces_clinical_table_for_matching(tmp_path, name, key):
    study_directory = write_study(tmp_path)
    expected_data_dir = DcmilTiles(study=study_directory).data_dir
    (tmp_path / "clinical.csv").unlink()
    with pytest.raises(InputError, match=r"clinical\.csv\) does not exist"):
        DcmilTiles(study=study_directory)

    slides_by_patient = {}
    for slide_id, patient_id in sorted(PATIENT_BY_SLIDE.items()):
        slides_by_patient.setdefault(patient_id, []).append(slide_id)
    files.write_json(study_directory / name, {key: slides_by_patient})
    assert DcmilTiles(study=study_directory).data_dir == expected_data_dir

    (study_directory / "tiles/scan 17.arrow").unlink()
    with pytest.raises(InputError, match=r"lacks 1 of the 18 slides.*scan 17"):
        DcmilTiles(study=study_directory)


def test_invalid_fold_role_or_study_raises(builder, tmp_path):
    with pytest.raises(InputError, match=r"role='val'.*folds \[0, 1\].*'validation'"):
        builder.as_dataset(fold=0, role="val")
    with pytest.raises(InputError, match="both fold and role"):
        builder.as_dataset(fold=0)
    with pytest.raises(InputError, match=r"has no cohort\.csv"):
        DcmilTiles(study=tmp_path)
