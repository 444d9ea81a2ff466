"""Parses TCGA barcodes. TCGA-A6-2671-01Z-00-DX1 has site A6, sample type 01 and slide type DX."""

import re
from typing import Literal

_BARCODE = re.compile(
    r"(?P<patient>TCGA-(?P<site>[A-Z0-9]{2})-[A-Z0-9]{4})(?![A-Z0-9])"
    r"(?:-(?P<sample>\d\d)[A-Z]?(?:-\d\d[A-Z]?-(?P<slide>DX|TS|BS|MS))?)?",
    re.IGNORECASE,
)
_NORMAL_SAMPLE_TYPES = range(10, 30)
_SECONDARY_TUMORS_BY_SAMPLE_TYPE = {
    **dict.fromkeys(("02", "04", "40"), "recurrence"),
    **dict.fromkeys(("06", "07"), "metastasis"),
    "05": "new primary tumor",
}
MELANOMA_SITES = frozenset(
    "3N BF D3 D9 DA EB EE ER FR FS FW GF GN HR IH LH OD QB RP W3 WE XV YD YG Z2".split()  # noqa: SIM905
)
"""The tissue source sites of TCGA-SKCM. Each site code belongs to one project."""


def parse_patient_id(name: str) -> str:
    """Returns the patient prefix of a barcode, or `name` itself if it is not a barcode."""
    match = _BARCODE.match(name)
    return match["patient"].upper() if match else name


def parse_site(name: str) -> str | None:
    """Returns the tissue source site, or None if `name` is not a barcode."""
    match = _BARCODE.match(name)
    return match["site"].upper() if match else None


def parse_secondary_tumor(name: str) -> str | None:
    """Returns the kind of tumor if the barcode's sample is not of the first primary tumor."""
    match = _BARCODE.match(name)
    return _SECONDARY_TUMORS_BY_SAMPLE_TYPE.get(match["sample"]) if match else None


def parse_slide_type(name: str) -> Literal["normal", "frozen", "diagnostic"] | None:
    """Returns None if `name` does not encode a slide type."""
    match = _BARCODE.match(name)
    if match and match["sample"] and int(match["sample"]) in _NORMAL_SAMPLE_TYPES:
        return "normal"
    if match and match["slide"]:
        return "diagnostic" if match["slide"].upper() == "DX" else "frozen"
    return None
