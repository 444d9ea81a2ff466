"""The AUC with which tile risk separates known lesions from the other tiles.

    dcmil explain --model_dir=study/model --slides=slides/ --out=study
    python experiments/lesion_auc.py --explained=study --lesions=lesions.csv

lesions.csv has slide_id,x,y,size: squares that do not overlap, in level-0 pixels. A tile is a
lesion if they cover more than half of it. Patients whom no fold held out are excluded.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from absl import app, flags
from sklearn.metrics import roc_auc_score

from dcmil_jax.errors import InputError
from dcmil_jax.pipeline.explained_patients import NEVER_HELD_OUT
from dcmil_jax.runtime import files


def compute_lesion_fractions(tiles: pd.DataFrame, lesions: pd.DataFrame) -> np.ndarray:
    """Returns the fraction of each tile's area that the squares in `lesions` cover."""
    starts, sides = tiles[["x", "y"]].to_numpy(float), tiles["side"].to_numpy(float)
    stops, areas = starts + sides[:, None], np.zeros(len(tiles))
    for x, y, size in lesions[["x", "y", "size"]].drop_duplicates().to_numpy():
        overlaps = np.minimum(stops, (x + size, y + size)) - np.maximum(starts, (x, y))
        areas += overlaps.clip(0).prod(1)
    return areas / sides**2


def read_labeled_tiles(directory: Path, lesions_path: Path) -> pd.DataFrame:
    """Returns slide_id,risk,is_lesion of every tile. `directory` is `explain/` or its parent."""
    if (directory / "explain").is_dir():
        directory /= "explain"
    slides = files.read_csv(directory / "slides.csv")
    lesions, tables = files.read_csv(lesions_path, numeric_columns=("x", "y", "size")), []
    for slide_id in slides["slide_id"][slides["basis"] != NEVER_HELD_OUT]:
        tiles = pd.read_csv(directory / "tiles" / f"{slide_id}.csv")
        if (tiles["unit"] != "level0_px").any():
            raise InputError(
                f"The tile coordinates of {slide_id} are in micrometres. Explain it with --slides."
            )
        fractions = compute_lesion_fractions(tiles, lesions[lesions["slide_id"] == slide_id])
        tables.append(tiles[["risk"]].assign(slide_id=slide_id, is_lesion=fractions > 0.5))
    if not tables or (tiles := pd.concat(tables))["is_lesion"].nunique() < 2:
        raise InputError(
            f"{lesions_path} covers none or all of the held-out tiles. Check its slide ids."
        )
    return tiles


def format_summary(tiles: pd.DataFrame) -> str:
    slide_aucs = [
        roc_auc_score(slide_tiles["is_lesion"], slide_tiles["risk"])
        for _, slide_tiles in tiles.groupby("slide_id")
        if slide_tiles["is_lesion"].nunique() == 2
    ]
    text = (
        f"AUC {roc_auc_score(tiles['is_lesion'], tiles['risk']):.3f} over {len(tiles):,} tiles "
        f"({tiles['is_lesion'].sum():,} lesions) of {tiles['slide_id'].nunique():,} slides."
    )
    if slide_aucs:
        text += f" Mean within the {len(slide_aucs):,} slides with both: {np.mean(slide_aucs):.3f}."
    return text


def main(_: list[str]) -> None:
    try:
        tiles = read_labeled_tiles(Path(flags.FLAGS.explained), Path(flags.FLAGS.lesions))
    except (InputError, FileNotFoundError) as error:
        raise SystemExit(str(error)) from None
    print(format_summary(tiles))


if __name__ == "__main__":
    flags.DEFINE_string("explained", None, "The --out directory of `dcmil explain`.", required=True)
    flags.DEFINE_string("lesions", None, "Table of slide_id,x,y,size.", required=True)
    app.run(main)
