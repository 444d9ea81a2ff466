"""`dcmil tile`. tests/slides/test_tiling.py tests the extraction and the cache."""

import json

import numpy as np
import pandas as pd
import pytest

import dcmil_jax
from dcmil_jax import cli
from dcmil_jax.slides.synthetic import write_slide
from dcmil_jax.tiles.store import open_store
from tests.slides.fixtures import BACKGROUND, TISSUE_CORNERS, draw_slide


@pytest.fixture
def slide_directory(tmp_path):
    """Three slides, in sorted order: without tissue, without an mpp, and valid."""
    directory = tmp_path / "slides"
    write_slide(directory / "blank.svs", np.full((300, 300, 3), BACKGROUND, np.uint8), 0.5)
    write_slide(directory / "no_mpp.svs", draw_slide(), None)
    write_slide(directory / "é 1.2.svs", draw_slide(), 0.5)
    return directory


def test_command_writes_the_store_and_reports_every_slide(slide_directory, tmp_path, capsys):
    output_directory = tmp_path / "out"
    cli.main(["tile", f"--slides={slide_directory}", f"--out={output_directory}", "--tile_px=64"])
    summary = capsys.readouterr().out
    assert "15 tiles from 1 of 3 slides" in summary
    assert "(1 without tissue, 1 failed)" in summary
    assert "no_mpp (failed): " in summary
    table = pd.read_csv(output_directory / "slides.csv")
    assert list(table["status"]) == ["no_tissue", "failed", "ok"]
    (stored_slide,) = open_store(output_directory)
    assert set(map(tuple, stored_slide.coordinates.tolist())) == TISSUE_CORNERS
    assert json.loads((output_directory / "config.json").read_text())["settings"]["tile_px"] == 64


def test_rerun_in_the_same_directory_applies_new_slide_flags(slide_directory, tmp_path):
    flags = {"slides": slide_directory, "out": tmp_path / "out", "tile_px": 64}
    assert dcmil_jax.tile(**flags).slides["tiles"].tolist() == [0, 0, 15]
    assert dcmil_jax.tile(**flags, slide_mpp="0.5").slides["tiles"].tolist() == [0, 15, 15]


def test_input_without_any_tiles_is_rejected(slide_directory, tmp_path):
    with pytest.raises(dcmil_jax.InputError, match=r"0 of 1 slides.*no_mpp\.svs: .*no resolution"):
        dcmil_jax.tile(slides=slide_directory / "no_mpp.svs", out=tmp_path / "out")
