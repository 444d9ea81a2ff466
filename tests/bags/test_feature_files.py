import json
import os

import h5py
import numpy as np
import pytest
import safetensors.numpy

from dcmil_jax import InputError
from dcmil_jax.bags.feature_files import (
    Provenance,
    compute_content_key,
    find_feature_files,
    merge_origins,
    open_feature_file,
    open_feature_files,
    validate_origin,
    write_features,
)
from dcmil_jax.bags.formats import FeatureCoordinates
from dcmil_jax.clinical.splits import Fold
from dcmil_jax.errors import SlideError

FEATURES = np.arange(12, dtype=np.float32).reshape(3, 4) - 5
XY = np.array([[0, 0], [224, 0], [0, 448]])
FOLD = Fold(1, tuple(f"{'é' * 40}{index}" for index in range(2000)), ("b",), ("c",))


def write_h5(path, file_attributes=(), coordinate_attributes=(), **arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(arrays)
        file.attrs.update(file_attributes)
        if coordinate_attributes:
            file["coords"].attrs.update(coordinate_attributes)
    return path


def open_files(path):
    return open_feature_files(find_feature_files(path), thread_count=2)


@pytest.mark.parametrize(
    ("stored_array", "dtype"),
    [
        (FEATURES[None], "float32"),
        (FEATURES.astype(">f2"), "float16"),
        (np.asfortranarray(FEATURES, np.float64), "float32"),
    ],
)
def test_arrays_are_read_as_float16_or_float32_matrices(tmp_path, stored_array, dtype):
    np.save(tmp_path / "a.1.npy", stored_array)
    write_h5(tmp_path / "deep/b.hdf5", features=stored_array)
    files = open_files(tmp_path)
    assert [file.slide_id for file in files.values()] == list(files) == ["a.1", "b"]
    for file in files.values():
        assert (file.instance_count, file.feature_dim, file.dtype, file.read_coordinates()) == (
            3,
            4,
            dtype,
            None,
        )
        np.testing.assert_array_equal(file.read(), FEATURES.astype(dtype), strict=True)


@pytest.mark.parametrize(
    ("name", "file_attributes", "coordinate_attributes", "scale", "unit", "tile_side"),
    [
        ("features", {}, {}, 1, "level0_px", None),
        ("features", {}, {"patch_size": 256, "downsample": [4.0, 4.0]}, 1, "level0_px", 1024),
        ("features", {}, {"patch_size": 256, "patch_size_level0": 512}, 1, "level0_px", 512),
        ("feats", {"unit": "um", "tile_size": 112.0}, {}, 1, "um", 112),
        ("feats", {"tile_size_um": 256.0}, {}, 1, "um", 256),
        ("feats", {}, {}, 256 / 224, "um", 256),
    ],
)
def test_coordinates_have_the_unit_and_tile_side_of_their_format(
    tmp_path, name, file_attributes, coordinate_attributes, scale, unit, tile_side
):
    path = write_h5(
        tmp_path / "a.h5", file_attributes, coordinate_attributes, coords=XY, **{name: FEATURES}
    )
    coordinates = open_files(path)["a"].read_coordinates()
    np.testing.assert_allclose(coordinates.xy, XY * scale)
    assert (coordinates.unit, coordinates.tile_side) == (unit, tile_side)


def test_coordinate_count_mismatch_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"shape \(3, 2\)"):
        open_files(write_h5(tmp_path / "a.h5", features=FEATURES, coords=XY[:2]))[
            "a"
        ].read_coordinates()


def test_clam_directory_gives_one_file_per_slide(tmp_path):
    write_h5(tmp_path / "patches/a.h5", coords=XY)
    write_h5(tmp_path / "patches/a_patches.h5", coords=XY)
    with pytest.raises(InputError, match="coordinates but no features"):
        find_feature_files(tmp_path)
    expected_path = write_h5(tmp_path / "h5_files/a.h5", features=FEATURES, coords=XY)
    write_h5(tmp_path / ".trash/a.h5", features=FEATURES)
    (tmp_path / "pt_files").mkdir()
    (tmp_path / "pt_files/a.pt").touch()
    (tmp_path / "pt_files/._a.pt").touch()
    assert find_feature_files(tmp_path) == {"a": expected_path}
    (tmp_path / "pt_files").rename(tmp_path / "other_model")
    with pytest.raises(InputError, match="1 of 1 slides have several files"):
        find_feature_files(tmp_path)


def test_mixed_feature_dims_are_rejected_except_for_empty_files(tmp_path):
    for name, features in {"a": FEATURES, "b": FEATURES[0], "empty": np.zeros(0)}.items():
        write_h5(tmp_path / f"{name}.h5", features=features)
    assert [file.read().shape for file in open_files(tmp_path).values()] == [(3, 4), (1, 4), (0, 4)]
    np.save(tmp_path / "mismatched.npy", FEATURES[:, :2])
    with pytest.raises(
        InputError, match=r"1 of 3 .* have 2 columns, and the rest 4 .*mismatched\.npy"
    ):
        open_files(tmp_path)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
def test_non_finite_value_is_rejected(tmp_path, dtype, value):
    np.save(tmp_path / "a.npy", np.array([[65504, -65504], [0, value]], dtype))
    with pytest.raises(InputError, match=r"a\.npy has NaN or infinite values in 1 of 2 rows"):
        open_files(tmp_path)["a"].read()


@pytest.mark.parametrize(
    "write_file",
    [
        lambda directory: (directory / "a.h5").write_text("not HDF5"),
        lambda directory: (directory / "a.npy").touch(),
        lambda directory: np.save(directory / "a.npy", np.array([{}], object)),
        lambda directory: np.save(directory / "a.npy", np.array([["x"]])),
        lambda directory: np.save(directory / "a.npy", np.zeros((2, 3, 4))),
        lambda directory: write_h5(directory / "a.h5", other=FEATURES),
    ],
)
def test_unreadable_file_error_names_the_path(tmp_path, write_file):
    write_file(tmp_path)
    with pytest.raises(InputError, match=r"a\.(h5|npy)"):
        open_files(tmp_path)


def test_pt_file_may_contain_a_tensor_an_array_or_a_dict(tmp_path):
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(FEATURES, requires_grad=True)
    for index, content in enumerate([tensor, tensor.bfloat16(), FEATURES, {"features": tensor}]):
        torch.save(content, tmp_path / f"{index}.pt")
    torch.save(tensor, tmp_path / "legacy.pt", _use_new_zipfile_serialization=False)
    np.testing.assert_array_equal(
        [file.read() for file in open_files(tmp_path).values()], [FEATURES] * 5
    )


def test_pt_file_with_python_objects_or_truncated_data_is_rejected(tmp_path):
    torch = pytest.importorskip("torch")
    path = tmp_path / "a.pt"
    torch.save({"features": torch.ones(9, 9), "directory": tmp_path}, path)
    with pytest.raises(InputError, match="could run code"):
        open_files(tmp_path)
    for size in (500, 0):
        path.write_bytes(path.read_bytes()[:size])
        with pytest.raises(InputError, match=r"a\.pt cannot be read"):
            open_files(tmp_path)


@pytest.mark.parametrize(
    ("directory_name", "shape"), [("stamp", (606, 1280)), ("stamp_old", (774, 768))]
)
def test_real_stamp_coordinates_are_spaced_by_the_tile_side(shared, directory_name, shape):
    (file,) = open_files(shared / "data/features" / directory_name).values()
    coordinates = file.read_coordinates()
    assert (file.read().shape, coordinates.unit) == (shape, "um")
    assert np.diff(np.unique(coordinates.xy[:, 0])).min() == pytest.approx(
        coordinates.tile_side, rel=1e-3
    )


@pytest.mark.parametrize(
    "provenance",
    [
        Provenance(),
        Provenance("fingerprint"),
        Provenance("fingerprint", "known", FOLD),
        Provenance("fingerprint", "unknown"),
        Provenance(None, "unknown"),
    ],
)
def test_provenance_and_source_key_round_trip(tmp_path, provenance):
    for slide_id in ("a", "b"):
        write_features(tmp_path / f"{slide_id}.h5", FEATURES, provenance, f"key-{slide_id}")
    first_file, second_file = (open_feature_file(tmp_path / name) for name in ("a.h5", "b.h5"))
    assert (first_file.provenance, first_file.source_key) == (provenance, "key-a")
    assert first_file.provenance.fold is second_file.provenance.fold
    np.testing.assert_array_equal(first_file.read(), FEATURES)


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        (None, Provenance()),
        ({"encoder": "e", "precision": "float32", "fixed": True}, Provenance("e")),
        ({"encoder": "e", "fixed": False, "splits": None}, Provenance("e", "unknown")),
        (
            {"encoder": "e", "splits": {"index": 2, "train": ["a"], "validation": [], "test": []}},
            Provenance("e", "known", Fold(2, ("a",), (), ())),
        ),
    ],
)
def test_stored_metadata_keys_determine_provenance(tmp_path, metadata, expected):
    attributes = {"dcmil": json.dumps(metadata)} if metadata else {}
    path = write_h5(tmp_path / "a.h5", attributes, features=FEATURES)
    assert open_feature_file(path).provenance == expected


@pytest.mark.parametrize("unit", ["level0_px", "um"])
def test_coordinates_round_trip(tmp_path, unit):
    path = tmp_path / "a.h5"
    write_features(path, FEATURES, Provenance(), "key", FeatureCoordinates(XY, unit, 224))
    coordinates = open_feature_file(path).read_coordinates()
    np.testing.assert_array_equal(coordinates.xy, XY)
    assert (coordinates.unit, coordinates.tile_side) == (unit, 224)


@pytest.mark.parametrize("new_features", [FEATURES[:2], np.tile(FEATURES, 2)])
def test_read_rejects_a_file_whose_shape_changed_after_opening(tmp_path, new_features):
    file = open_feature_file(write_h5(tmp_path / "a.h5", features=FEATURES))
    write_h5(file.path, features=new_features)
    with pytest.raises(InputError, match="changed while"):
        file.read()


WIDE_FEATURES = np.arange(24, dtype=np.float32).reshape(3, 8)
WRITERS_BY_SUFFIX = {
    ".h5": write_h5,
    ".npz": np.savez_compressed,
    ".safetensors": lambda path, **arrays: path.write_bytes(safetensors.numpy.save(arrays)),
}


@pytest.mark.parametrize("suffix", WRITERS_BY_SUFFIX)
@pytest.mark.parametrize(
    ("feature_key", "coordinate_key"),
    [
        ("features", "coords"),
        ("features/uni", "coords"),
        ("features/uni", "features/coords"),
        ("slide/feats", "slide/coords"),
        ("embeddings", "positions"),
    ],
)
def test_features_and_coordinates_are_found_in_any_container(
    tmp_path, suffix, feature_key, coordinate_key
):
    arrays = {feature_key: WIDE_FEATURES.astype(np.float16), coordinate_key: XY}
    WRITERS_BY_SUFFIX[suffix](tmp_path / f"a{suffix}", **arrays)
    file = open_files(tmp_path)["a"]
    np.testing.assert_array_equal(file.read(), arrays[feature_key], strict=True)
    np.testing.assert_array_equal(file.read_coordinates().xy, XY)


@pytest.mark.parametrize("suffix", WRITERS_BY_SUFFIX)
def test_ambiguous_or_truncated_container_is_rejected(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    WRITERS_BY_SUFFIX[suffix](path, **{"features/conch": FEATURES, "features/uni": FEATURES})
    with pytest.raises(InputError, match="`features/conch` and `features/uni`"):
        open_files(tmp_path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match=rf"a\{suffix} cannot be read"):
        open_files(tmp_path)


def test_pickled_npz_features_are_rejected(tmp_path):
    np.savez(tmp_path / "a.npz", features=np.array([[{}]], object))
    with pytest.raises(InputError, match="not a numeric array"):
        open_files(tmp_path)


def test_bfloat16_safetensors_are_read_as_float32(tmp_path):
    import jax.numpy as jnp

    WRITERS_BY_SUFFIX[".safetensors"](
        tmp_path / "a.safetensors", x=WIDE_FEATURES.astype(jnp.bfloat16)
    )
    np.testing.assert_array_equal(open_files(tmp_path)["a"].read(), WIDE_FEATURES, strict=True)


@pytest.mark.parametrize(
    ("feature_name", "coordinate_name", "tile_side"),
    [
        ("a.1.features.0.npy", "a.1.position.npy", 224),
        ("a.1.npy", "a.1_coords.npy", 224),
        ("features/a.1.npy", "coords/a.1.npy", 224),
        ("pt_files/a.1.npy", "patches/a.1.h5", 512),
        ("features_uni/a.1.npy", "patches/a.1_patches.h5", 512),
    ],
)
def test_coordinate_file_is_paired_and_is_not_a_slide(
    tmp_path, feature_name, coordinate_name, tile_side
):
    feature_path, coordinate_path = tmp_path / feature_name, tmp_path / coordinate_name
    for path in (feature_path, coordinate_path):
        path.parent.mkdir(exist_ok=True)
    np.save(feature_path, FEATURES)
    if coordinate_path.suffix == ".h5":
        write_h5(coordinate_path, {}, {"patch_size": 256, "downsample": [2, 2]}, coords=XY)
    else:
        np.save(coordinate_path, np.hstack([XY, XY + 224]))
    assert find_feature_files(tmp_path) == {"a.1": feature_path}
    file = open_feature_file(feature_path)
    coordinates = file.read_coordinates()
    np.testing.assert_array_equal(coordinates.xy, XY)
    assert (file.slide_id, coordinates.tile_side) == ("a.1", tile_side)

    np.save(feature_path, FEATURES[:2])
    with pytest.raises(SlideError, match=rf"{coordinate_name} has `coords` of shape"):
        open_feature_file(feature_path).read_coordinates()


def test_wide_array_with_a_coordinate_tag_is_a_slide(tmp_path):
    np.save(tmp_path / "a_patches.npy", WIDE_FEATURES)
    assert list(find_feature_files(tmp_path)) == ["a_patches"]


def test_csv_features_error_names_a_file_and_the_conversion(tmp_path):
    for slide_id in "ab":
        np.savetxt(tmp_path / f"{slide_id}.csv", FEATURES, delimiter=",")
    with pytest.raises(InputError, match=r"2 CSV or TSV files \(first: a\.csv\).*numpy\.save"):
        find_feature_files(tmp_path)


@pytest.mark.parametrize("suffix", [*WRITERS_BY_SUFFIX, ".npy", ".pt"])
def test_file_names_that_are_not_utf8_give_distinct_encodable_ids(tmp_path, suffix):
    for name in (b"B\xe9a", b"B\xe8a"):
        path = tmp_path / f"a{suffix}"
        if suffix == ".pt":
            torch = pytest.importorskip("torch")
            torch.save(torch.tensor(FEATURES), path)
        elif suffix == ".npy":
            np.save(path, FEATURES)
        else:
            WRITERS_BY_SUFFIX[suffix](path, features=FEATURES)
        path.rename(path.with_stem(os.fsdecode(name)))
    files = open_files(tmp_path)
    assert list(files) == [file.slide_id for file in files.values()] == ["B%E8a", "B%E9a"]
    np.testing.assert_array_equal(files["B%E9a"].read(), FEATURES)


@pytest.mark.parametrize("column_order", [[0, 1], [1, 0]])
def test_stamp_v1_axis_order_follows_from_row_major_order(tmp_path, column_order):
    xy = np.array([(x, y) for y in range(2) for x in range(3)])
    write_h5(tmp_path / "a.h5", feats=np.ones((6, 8)), coords=xy[:, column_order] * 224)
    np.testing.assert_array_equal(open_files(tmp_path)["a"].read_coordinates().xy, xy * 256)


def test_real_stamp_v1_coordinates_are_transposed(shared):
    (file,) = open_files(shared / "data/features/stamp_old").values()
    assert file.read_coordinates().xy.max(axis=0).tolist() == [99 * 256, 34 * 256]


def test_slide_level_features_have_no_tile_coordinates(tmp_path):
    file = open_feature_file(write_h5(tmp_path / "a.h5", features=FEATURES[0], coords=XY))
    assert file.read().shape == (1, 4)
    with pytest.raises(SlideError, match="slide-level features: one vector for 3 tiles"):
        file.read_coordinates()


def write_trident_file(path, encoder="uni_v1", magnification=20, scan_magnification=40):
    attributes = {
        "patch_size": 256,
        "patch_size_level0": 256 * scan_magnification // magnification,
        "level0_magnification": scan_magnification,
        "target_magnification": magnification,
        "name": path.stem,
        "savetodir": str(path.parent),
    }
    with h5py.File(write_h5(path, {}, attributes, features=FEATURES, coords=XY), "r+") as file:
        file["features"].attrs.update(encoder=encoder, name=path.stem)


def test_origin_is_equal_across_scanners_and_holds_no_path(tmp_path):
    write_trident_file(tmp_path / "a.h5", scan_magnification=20)
    write_trident_file(tmp_path / "b.h5", encoder=np.bytes_("/home/user/UNI_v1"))
    write_h5(tmp_path / "clam.h5", {}, {"patch_size": 512}, features=FEATURES, coords=XY)
    files = open_files(tmp_path)
    expected = {"extractor": "uni_v1", "magnification": "20x", "tile_size_px": "256 px"}
    assert [file.origin for file in files.values()] == [expected, expected, {}]
    assert merge_origins(files.values()) == expected


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"extractor": "STAMP-extract-001_01-10-2023_uni"}, {}),
        ({"extractor": "uni-0a1b2c3d", "unit": "um", "tile_size": 256}, {"tile_size_um": "256 um"}),
        (
            {"extractor": "uni", "tile_size_um": 112.0, "tile_size_px": 224, "code_hash": "0"},
            {"tile_size_um": "112 um", "tile_size_px": "224 px"},
        ),
    ],
)
def test_stamp_origin_omits_the_version_of_stamp(tmp_path, attributes, expected):
    file = open_feature_file(write_h5(tmp_path / "a.h5", attributes, feats=FEATURES))
    assert file.origin == {"extractor": "uni", **expected}


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"encoder": "resnet50"}, r"extractor: uni_v1 in 2 .*resnet50 in 1 \(first: .*c\.h5\)"),
        ({"magnification": 10}, r"magnification: 20x in 2 .*10x in 1 \(first: .*c\.h5\)"),
    ],
)
def test_merge_origins_rejects_a_mix(tmp_path, arguments, pattern):
    for slide_id in "ab":
        write_trident_file(tmp_path / f"{slide_id}.h5")
    write_trident_file(tmp_path / "c.h5", **arguments)
    with pytest.raises(InputError, match=pattern):
        merge_origins(open_files(tmp_path).values())


def test_validate_origin_compares_only_common_keys():
    expected = {"extractor": "uni_v1", "magnification": "20x"}
    validate_origin(expected, {"extractor": "uni_v1", "tile_size_um": "256 um"})
    validate_origin({}, expected)
    with pytest.raises(InputError, match=r"extractor resnet50, but .* extractor uni_v1\."):
        validate_origin(expected, {"extractor": "resnet50", "magnification": "20x"})


def test_content_key_depends_on_shape_and_values_only(tmp_path):
    features = np.random.default_rng(0).normal(size=(600, 8)).astype(np.float16)
    np.save(tmp_path / "copy.npy", np.asfortranarray(features, np.float64))
    for index, (suffix, write_file) in enumerate(WRITERS_BY_SUFFIX.items()):
        write_file(tmp_path / f"{index}{suffix}", features=features)
    (key,) = set(map(compute_content_key, open_files(tmp_path).values()))
    changed_features = features.copy()
    changed_features[-1, -1] += 1
    for other_features in (changed_features, features.reshape(300, 16)):
        np.save(tmp_path / "other.npy", other_features)
        assert compute_content_key(open_feature_file(tmp_path / "other.npy")) != key
