"""Resolves a slide's micrometres per pixel (mpp) from its metadata and `--slide_mpp`."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from dcmil_jax.clinical.tables import read_table
from dcmil_jax.clinical.values import parse_numbers
from dcmil_jax.errors import InputError, SlideError
from dcmil_jax.slides.slide_files import get_slide_names
from dcmil_jax.tiles.spec import MPP_AT_1X

logger = logging.getLogger(__name__)

# Larger values are print resolutions that image editors write: 600 dpi is 42 um/px.
_MIN_MPP, _MAX_MPP = 0.02, 40.0
_MPP_TOLERANCE = 0.05
_OBJECTIVE_POWER_TOLERANCE = 0.35


@dataclasses.dataclass(frozen=True)
class MppOverrides:
    """The parsed `--slide_mpp`: a fallback for slides that record no mpp, or values by slide id."""

    fallback_mpp: float | None = None
    mpp_by_slide: Mapping[str, float] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_flag(cls, slide_mpp: str | None) -> Self:
        if slide_mpp is None:
            return cls()
        if Path(slide_mpp).is_file():
            return cls(mpp_by_slide=_read_mpp_table(Path(slide_mpp)))
        if not _is_valid_mpp(mpp := _parse_float(slide_mpp)):
            raise InputError(
                f"--slide_mpp: {slide_mpp} is neither a file nor a number from {_MIN_MPP:g} to "
                f"{_MAX_MPP:g}. Pass micrometres per pixel (0.5 at 20x), or a table of "
                "slide_id,mpp."
            )
        return cls(fallback_mpp=mpp)


def _read_mpp_table(path: Path) -> dict[str, float]:
    table = read_table(path, ["slide_id", "mpp"])
    table = table[table["mpp"] != ""]
    mpp_by_slide: dict[str, float] = {}
    for slide_id, mpp in zip(table["slide_id"], parse_numbers(table["mpp"]), strict=True):
        if not _is_valid_mpp(mpp) or mpp_by_slide.setdefault(slide_id, float(mpp)) != mpp:
            raise InputError(
                f"--slide_mpp: in {path}, slide {slide_id} needs exactly one mpp from "
                f"{_MIN_MPP:g} to {_MAX_MPP:g}. Correct or delete its row."
            )
    return mpp_by_slide


def resolve_mpp(
    slide_id: str, path: Path, properties: Mapping[str, str], overrides: MppOverrides
) -> float:
    """Returns the first available of: the table's mpp, recorded mpp, objective power, fallback.

    Raises `SlideError` if there is none.
    """
    mpp_x, mpp_y = (_parse_float(properties.get(f"openslide.mpp-{axis}")) for axis in "xy")
    objective_power = _parse_float(properties.get("openslide.objective-power"))
    objective_mpp = MPP_AT_1X / objective_power if objective_power > 0 else math.nan
    table_values = map(overrides.mpp_by_slide.get, get_slide_names(slide_id, path))
    if table_mpp := next(filter(None, table_values), None):
        if _is_valid_mpp(mpp_x) and not math.isclose(table_mpp, mpp_x, rel_tol=_MPP_TOLERANCE):
            logger.warning(
                "%s records %g um/px. Using %g from --slide_mpp.", path, mpp_x, table_mpp
            )
        return table_mpp
    if _is_valid_mpp(mpp_x):
        if _is_valid_mpp(mpp_y) and not math.isclose(mpp_x, mpp_y, rel_tol=_MPP_TOLERANCE):
            raise SlideError(
                f"The slide's pixels are not square ({mpp_x:g} by {mpp_y:g} um). If its metadata "
                "is wrong, list the slide in a table of slide_id,mpp and pass --slide_mpp=TABLE."
            )
        is_consistent = math.isclose(mpp_x, objective_mpp, rel_tol=_OBJECTIVE_POWER_TOLERANCE)
        if objective_power > 0 and not is_consistent:
            logger.warning(
                "%s records %g um/px and a %gx objective, which are inconsistent. Using um/px.",
                path,
                mpp_x,
                objective_power,
            )
        return mpp_x
    if _is_valid_mpp(objective_mpp):
        return objective_mpp
    if overrides.fallback_mpp:
        return overrides.fallback_mpp
    detail = f" ({mpp_x:.3g} um/px is outside the range of scanners)" if mpp_x > 0 else ""
    raise SlideError(
        f"The slide records no resolution{detail}. Pass micrometres per pixel with --slide_mpp: "
        "a number for all such slides, or a table of slide_id,mpp."
    )


def _parse_float(text: str | None) -> float:
    """Returns NaN if `text` is None or is not a number."""
    try:
        return float(text or "nan")
    except ValueError:
        return math.nan


def _is_valid_mpp(mpp: float) -> bool:
    return _MIN_MPP <= mpp <= _MAX_MPP
