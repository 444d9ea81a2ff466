import io

import matplotlib as mpl
import pytest
from matplotlib.figure import Figure

from dcmil_jax.report.style import STYLE, create_style, escape_missing_glyphs


@pytest.mark.filterwarnings("error")
def test_installed_font_is_used_for_a_character_that_the_default_font_lacks(caplog):
    text = "\N{CIRCLED LATIN CAPITAL LETTER A}"  # Matplotlib's STIXGeneral has it.
    style = create_style([text])
    assert len(style["font.family"]) == 2
    assert escape_missing_glyphs(text) == text
    with mpl.rc_context(style):
        figure = Figure()
        figure.text(0, 0, text)
        figure.savefig(io.BytesIO(), format="png")
    assert not caplog.records


def test_ordinary_text_needs_only_the_default_style():
    assert create_style(["Größe ≤ 5 µm\n"]) == STYLE


def test_undecodable_byte_of_a_file_name_is_escaped():
    assert escape_missing_glyphs("a\udce9") == "a<U+DCE9>"
