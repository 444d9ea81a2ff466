import cv2
import numpy as np
import pytest

from dcmil_jax.slides.synthetic import write_slide
from dcmil_jax.slides.tissue import has_cellular_detail
from dcmil_jax.tiles.spec import TileSpec
from tests.slides.fixtures import BACKGROUND, TISSUE_CORNERS, draw_slide, read_tiles


def tile_image(directory, rgb, **options):
    write_slide(directory / "a.svs", rgb, 0.5)
    return set(read_tiles(directory / "a.svs", **options))


@pytest.mark.parametrize("ink_color", [(165, 190, 230), (235, 170, 190), (205, 170, 220)])
def test_faint_pen_of_any_color_is_dropped(tmp_path, ink_color):
    rgb = draw_slide()
    rgb[:64] = np.random.default_rng(0).normal(0, 4, (64, 640, 1)) + ink_color
    assert tile_image(tmp_path, rgb) == TISSUE_CORNERS


@pytest.mark.parametrize("tint", [(0.97, 0.95, 0.86), (1, 0.94, 0.75)])
@pytest.mark.parametrize("tinted_width", [128, 640], ids=["edge", "everywhere"])
def test_yellowed_background_is_dropped(tmp_path, tint, tinted_width):
    rgb = draw_slide()
    rgb[:, :tinted_width] = rgb[:, :tinted_width] * tint
    assert tile_image(tmp_path, rgb) == TISSUE_CORNERS


def test_thin_membranes_of_fat_are_kept(tmp_path):
    rgb = np.full((1024, 1536, 3), BACKGROUND, np.uint8)
    fat = rgb[256:768, 256:1280]
    for offset in range(3):
        fat[offset::72] = fat[:, offset::72] = (222, 165, 205)
    expected_corners = {(x, y) for x in range(256, 1280, 256) for y in (256, 512)}
    assert tile_image(tmp_path, rgb, spec=TileSpec(tile_px=256)) == expected_corners


def test_speck_of_dust_is_not_cellular_detail():
    rgb = np.full((512, 512, 3), BACKGROUND, np.uint8)
    rgb[100:112, 100:112] = 60
    assert not has_cellular_detail([rgb], 0.5, np.array(BACKGROUND))


@pytest.mark.parametrize("tissue_class", ["ADI", "MUC", "STR"])
def test_real_pale_tissue_is_kept(shared, tmp_path, tissue_class):
    paths = sorted((shared / "data/tissue").glob(f"{tissue_class}-*"))
    rgb = np.hstack([cv2.imread(str(path), cv2.IMREAD_COLOR_RGB) for path in paths])
    rgb = np.pad(rgb, ((224, 224), (0, 0), (0, 0)), constant_values=244)
    corners = tile_image(tmp_path, rgb, spec=TileSpec(tile_px=224))
    assert corners == {(224 * index, 224) for index in range(len(paths))}
