import re

import pytest

from dcmil_jax.report import writing


@pytest.fixture
def write_page(tmp_path, monkeypatch):
    """Returns a function from inputs to (report, HTML). Figures are not saved, which is slow."""
    monkeypatch.setattr(writing, "_save_figure", lambda *_: b"")

    def write_and_read_page(inputs):
        report = writing.write_report(inputs, tmp_path)
        html = report.path.read_text()
        assert not re.search(r"\b(nan|None|inf)\b", html)
        return report, html

    return write_and_read_page
