import pytest

from dcmil_jax.config import SlideConfig
from dcmil_jax.errors import InputError, SlideError
from dcmil_jax.slides.reader import open_slide
from dcmil_jax.slides.resolution import MppOverrides
from dcmil_jax.slides.synthetic import write_slide
from tests.slides.fixtures import draw_slide, draw_tissue, write_generic_tiff


def read_mpp(path, slide_mpp=None):
    with open_slide(path, SlideConfig(slide_mpp=slide_mpp)) as slide:
        return slide.mpp


@pytest.mark.parametrize(
    ("recorded_mpp", "objective_power", "slide_mpp", "expected_mpp", "expects_warning"),
    [
        (0.2525, 40, "0.5", 0.2525, False),
        (0.25, 20, None, 0.25, True),
        (None, 40, "0.5", 0.25, False),
        (None, None, "0.3", 0.3, False),
    ],
)
def test_precedence_is_recorded_mpp_then_objective_power_then_flag(
    tmp_path, caplog, recorded_mpp, objective_power, slide_mpp, expected_mpp, expects_warning
):
    path = tmp_path / "a.svs"
    write_slide(path, draw_tissue(64, 64), recorded_mpp, objective_power=objective_power)
    assert read_mpp(path, slide_mpp) == pytest.approx(expected_mpp)
    assert ("inconsistent" in caplog.text) == expects_warning


def test_missing_or_print_resolution_raises(tmp_path):
    write_slide(tmp_path / "a.svs", draw_slide(), None)
    write_generic_tiff(tmp_path / "b.tiff", draw_slide(), dpi=72)
    for name in ("a.svs", "b.tiff"):
        with pytest.raises(SlideError, match=r"no resolution.*--slide_mpp"):
            read_mpp(tmp_path / name)


@pytest.mark.parametrize(
    ("slide_id", "recorded_mpp", "expected_mpp"),
    [("007", None, 0.252), ("overridden", 1, 0.499), ("empty", 0.3, 0.3)],
)
def test_mpp_table_overrides_recorded_mpp(tmp_path, slide_id, recorded_mpp, expected_mpp):
    table_path, slide_path = tmp_path / "mpp.csv", tmp_path / f"{slide_id}.svs"
    table_path.write_text("slide_id;mpp\n007;0,252\noverridden;0,499\nempty;\n")
    write_slide(slide_path, draw_tissue(64, 64), recorded_mpp)
    assert read_mpp(slide_path, str(table_path)) == pytest.approx(expected_mpp)


@pytest.mark.parametrize("rows", ["a,fine", "a,0", "a,0.25\na,0.5"])
def test_invalid_mpp_table_error_names_the_file(tmp_path, rows):
    table_path = tmp_path / "mpp.csv"
    table_path.write_text(f"slide_id,mpp\n{rows}\n")
    with pytest.raises(InputError, match=r"mpp\.csv"):
        MppOverrides.from_flag(str(table_path))


@pytest.mark.parametrize("slide_mpp", ["0", "-1", "nan", "20x", "missing.csv"])
def test_invalid_slide_mpp_flag_raises(slide_mpp):
    with pytest.raises(InputError, match="--slide_mpp"):
        MppOverrides.from_flag(slide_mpp)
