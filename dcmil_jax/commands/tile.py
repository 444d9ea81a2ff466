"""`dcmil tile`: extracts the tiles of slides into a tile store."""

import dataclasses
from pathlib import Path

import pandas as pd

from dcmil_jax.commands.output_directory import STORE_OUTPUTS
from dcmil_jax.commands.session import open_session, write_config
from dcmil_jax.commands.settings import Settings, define_command
from dcmil_jax.errors import InputError
from dcmil_jax.runtime import distributed
from dcmil_jax.runtime.threads import get_thread_count
from dcmil_jax.slides.discovery import find_slides
from dcmil_jax.slides.tiling import create_tile_spec, tile_slides

_MAX_LISTED_SLIDES = 20


@dataclasses.dataclass(frozen=True)
class TileResult:
    out: Path
    """The output directory."""
    slides: pd.DataFrame
    """`slide_id,status,mpp,tiles,reason`, as in slides.csv."""

    def __str__(self) -> str:
        counts = self.slides["status"].value_counts()
        slides_with_reason = self.slides[self.slides["reason"] != ""]
        lines = [
            f"{self.slides['tiles'].sum():,} tiles from {counts.get('ok', 0)} of "
            f"{len(self.slides)} slides are in {self.out / 'tiles'} "
            f"({counts.get('no_tissue', 0)} without tissue, {counts.get('failed', 0)} failed)."
        ]
        for row in slides_with_reason[:_MAX_LISTED_SLIDES].itertuples():
            lines.append(f"  {row.slide_id} ({row.status}): {row.reason}")
        if len(slides_with_reason) > _MAX_LISTED_SLIDES:
            lines.append(f"  ... and {len(slides_with_reason) - _MAX_LISTED_SLIDES} more.")
        lines.append(f"See {self.out / 'slides.csv'} and the thumbnails in {self.out / 'qc'}.")
        return "\n".join(lines)


@define_command
def tile(settings: Settings) -> TileResult:
    """Writes a tile store of `slides` in `out`. It is an error only if no slide has tiles."""
    assert settings.paths.slides
    directory, thread_count = settings.paths.out, get_thread_count(settings.runtime.threads)
    with open_session(settings, STORE_OUTPUTS):
        spec = create_tile_spec(settings.tile, settings.slide)
        paths = find_slides(settings.paths.slides)
        table = tile_slides(paths, directory, spec, settings.slide, thread_count)
        if distributed.is_primary_process():
            write_config(settings)
    if not (table["status"] == "ok").any():
        first_row = table.iloc[0]
        raise InputError(
            f"--slides: 0 of {len(table)} slides gave tiles; {directory / 'slides.csv'} has each "
            f"reason. First, {paths[first_row['slide_id']]}: {first_row['reason']}"
        )
    return TileResult(directory, table)
