"""The rcParams, fonts and lines of every figure. Text from the user is never parsed as mathtext.

Colors are from the Okabe-Ito palette, and the line styles also differ in grayscale.
"""

import functools
import logging
from collections.abc import Iterable
from typing import Any

from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_DEFAULT_FAMILY = "DejaVu Sans"
# These fonts of Matplotlib map characters to placeholders or to TeX's symbols.
_SYMBOL_FAMILY_PREFIXES = ("Last Resort", "cm", "STIXNonUnicode", "STIXSize")

logger = logging.getLogger(__name__)

STYLE: Any = {
    "font.family": [_DEFAULT_FAMILY],
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "pdf.fonttype": 42,
    "text.parse_math": False,
    "text.usetex": False,
}
PANEL_SIZE_INCHES = (4.4, 4.2)
BLUE, GRAY = "#0072B2", "#767676"
PRIMARY_LINE: Any = {"color": BLUE, "linestyle": "-"}
SECONDARY_LINE: Any = {"color": "#D55E00", "linestyle": "--"}
TERTIARY_LINE: Any = {"color": "#009E73", "linestyle": "-."}
REFERENCE_LINE: Any = {"color": GRAY, "linestyle": ":", "linewidth": 1}
LINES_BY_RISK_GROUP = {"low": PRIMARY_LINE, "high": SECONDARY_LINE, "": PRIMARY_LINE}
"""risk_group is empty for an imported checkpoint."""


def create_unit_square(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    """Returns axes from 0 to 1, with the diagonal drawn."""
    figure = Figure(PANEL_SIZE_INCHES, layout="constrained")
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], **REFERENCE_LINE)
    axes.set(xlim=(-0.01, 1.01), ylim=(-0.01, 1.01), xlabel=x_label, ylabel=y_label)
    return figure, axes


def create_style(texts: Iterable[str]) -> Any:
    """Returns `STYLE` with the installed fonts that `texts` need.

    Logs one message if some character has no font. Draw `texts` with `escape_missing_glyphs`.
    """
    families_by_character = {
        character: _find_font_family(character) for character in sorted(set("".join(texts)))
    }
    if missing := [character for character, family in families_by_character.items() if not family]:
        logger.warning(
            "No installed font has %d of the characters in the figures' text, so they are drawn as "
            "codes such as %s. To draw them, install a font that has them, such as Noto Sans CJK, "
            "and delete Matplotlib's font cache.",
            len(missing),
            escape_missing_glyphs(missing[0]),
        )
    families = [_DEFAULT_FAMILY, *filter(None, families_by_character.values())]
    return STYLE | {"font.family": list(dict.fromkeys(families))}


def escape_missing_glyphs(text: str) -> str:
    """Replaces each character that no installed font has with its code point, as in <U+60A3>."""
    return "".join(
        character if _find_font_family(character) else f"<U+{ord(character):04X}>"
        for character in text
    )


@functools.cache
def _find_font_family(character: str) -> str | None:
    if character == "\n":
        return _DEFAULT_FAMILY
    installed_families = {
        font.name
        for font in font_manager.fontManager.ttflist
        if (font.style, font.weight) == ("normal", 400)
        and not font.name.startswith(_SYMBOL_FAMILY_PREFIXES)
    }
    for family in (_DEFAULT_FAMILY, *sorted(installed_families)):
        if ord(character) in _read_code_points(family):
            return family
    return None


@functools.cache
def _read_code_points(family: str) -> frozenset[int]:
    """Returns the characters of a font, or none if it was removed or cannot be loaded."""
    try:
        properties = font_manager.FontProperties(family=[family], style="normal", weight="normal")
        path = font_manager.findfont(properties, fallback_to_default=False)
        return frozenset(font_manager.get_font(path).get_charmap())
    except (OSError, RuntimeError, ValueError):
        return frozenset()
