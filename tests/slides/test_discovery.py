import pytest

from dcmil_jax.errors import InputError, SlideError
from dcmil_jax.slides.discovery import find_slides
from dcmil_jax.slides.slide_files import list_slide_files
from tests.slides.fixtures import read_tiles


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def test_slide_ids_are_file_stems_in_any_subdirectory(tmp_path):
    create_files(tmp_path, "b.1.svs", "uuid/b.2.SVS", "é 1.ndpi")
    create_files(tmp_path, "uuid/logs/b.2.svs.parcel", "a.csv", "._b.1.svs", ".trash/b.1.svs")
    paths = find_slides(tmp_path)
    assert list(paths) == ["b.1", "b.2", "é 1"]
    assert find_slides(paths["b.2"]) == {"b.2": tmp_path / "uuid/b.2.SVS"}


def test_symlinked_directories_are_searched_once(tmp_path):
    create_files(tmp_path, "target/a.svs", "slides/b.svs")
    (tmp_path / "slides/link").symlink_to(tmp_path / "target")
    (tmp_path / "slides/cycle").symlink_to(tmp_path / "slides")
    assert list(find_slides(tmp_path / "slides")) == ["a", "b"]


@pytest.mark.parametrize("duplicate", ["two/a.svs", "one/a.tiff", "two/A.svs"])
def test_duplicate_slide_id_error_names_both_files(tmp_path, duplicate):
    create_files(tmp_path, "one/a.svs", duplicate)
    with pytest.raises(InputError, match=f"one/a.svs and .*{duplicate}"):
        find_slides(tmp_path)


def test_directory_without_slides_raises(tmp_path):
    with pytest.raises(InputError, match="contains no slides"):
        find_slides(tmp_path)


def test_unreadable_dicom_files_are_listed(tmp_path):
    create_files(tmp_path, "a.dcm", "b.dcm")
    assert list(find_slides(tmp_path)) == ["a", "b"]


def test_ome_is_not_part_of_the_id(tmp_path):
    create_files(
        tmp_path, "a.ome.tif", "b.OME.btf", "c.qptiff", "d.png", "e.jpeg", "f.ome.zarr/0.png"
    )
    assert list(find_slides(tmp_path)) == list("abcdef")


def test_unsupported_images_are_listed_unless_converted(tmp_path):
    create_files(tmp_path, "a.vsi", "_a_/stack1/frame.tif", "b.isyntax", "b.ome.tif", "c.bmp")
    assert [path.name for path in find_slides(tmp_path).values()] == ["a.vsi", "b.ome.tif", "c.bmp"]


def test_previews_and_data_files_are_not_slides(tmp_path):
    create_files(tmp_path, "a.svs", "a.png", "a.jpg", "a.svs.png", "thumbnails/A_thumb.jpg")
    create_files(tmp_path, "b.mrxs", "b/Slidedat.ini", "b/scan.jpg", "c_0.jpg", "a_2.png")
    create_files(tmp_path, "one/d.svs", "one/label.png", "two/e.svs", "two/label.png")
    (tmp_path / "c.vms").write_text("[Virtual Microscope Specimen]\r\nImageFile=c_0.jpg\r\n")
    assert list(find_slides(tmp_path)) == ["a", "a_2", "b", "c", "d", "e"]


@pytest.mark.parametrize("output_name", [".", "study"])
def test_outputs_of_commands_are_not_slides(tmp_path, output_name):
    create_files(tmp_path, "a.png", "other/figures/b.png")
    outputs = "qc/a.jpg", "figures/roc.png", "heatmaps/high.png", "explain/a/risk.png"
    create_files(tmp_path / output_name, ".dcmil.json", "qc/c.svs", *outputs)
    assert list(find_slides(tmp_path)) == ["a", "b", "c"]


def write_dicom(shared, path, series_index):
    """Writes the shared DICOM slide under its own UIDs, at 0.5 um/px."""
    data = (shared / "data/slides/camelyon-overview.dcm").read_bytes()
    for uid_ending in (b"1688792467737634", b"1692202754030785"):
        data = data.replace(uid_ending, uid_ending[:-1] + b"%d" % series_index)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data.replace(b"0.028968", b"0.000500").replace(b"0.028969", b"0.000500"))


def test_directory_of_one_dicom_series_is_one_slide(tmp_path, shared):
    write_dicom(shared, tmp_path / "a.1/level-0.dcm", 1)
    write_dicom(shared, tmp_path / "a.1/level-1.dcm", 1)
    write_dicom(shared, tmp_path / "b/1.2.840.7", 2)
    create_files(tmp_path, "b/label.png", "c/level-0.dcm")
    paths = find_slides(tmp_path)
    assert paths == {name: tmp_path / name for name in ("a.1", "b", "c")}
    assert find_slides(tmp_path / "a.1") == {"a.1": tmp_path / "a.1"}
    assert read_tiles(paths["a.1"]) == read_tiles(paths["b"])
    with pytest.raises(SlideError, match="0 of 1 DICOM files"):
        read_tiles(paths["c"])


def test_dicom_series_that_share_a_directory_are_named_after_a_file(tmp_path, shared):
    for name, series_index in [("a", 1), ("a_copy", 1), ("b", 2)]:
        write_dicom(shared, tmp_path / f"{name}.dcm", series_index)
    paths = find_slides(tmp_path)
    assert list(paths) == ["a", "b"]
    assert [path.stem for path in list_slide_files(paths["a"])] == ["a", "a_copy"]
