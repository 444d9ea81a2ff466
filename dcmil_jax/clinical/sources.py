"""Column names, status codes and units of public exports and other clinical tables.

Names are compared without letter case, spaces and punctuation.
"""

import dataclasses
import itertools
from collections.abc import Mapping

ENDPOINTS = ("OS", "DSS", "PFI")
DAYS_PER_UNIT = {"days": 1.0, "weeks": 7.0, "months": 365 / 12, "years": 365.0}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Source:
    """A public export, recognized by `id_column`, `required_columns` and an endpoint's columns."""

    name: str
    id_column: str
    endpoints: Mapping[str, tuple[str, str]]
    """The status column and the time column of each endpoint."""
    time_unit: str = "days"
    days_per_month: float = DAYS_PER_UNIT["months"]
    required_columns: tuple[str, ...] = ()
    death_time_column: str | None = None
    """The time to death, if the endpoint's time column holds only the last follow-up."""
    primary_diagnosis_column: str | None = None
    """Is true on the rows of the diagnosis that the patient was enrolled for."""


_CDR_ENDPOINTS = {name: (name, f"{name}.time") for name in ENDPOINTS}
SOURCES = (
    Source(name="TCGA-CDR", id_column="bcr_patient_barcode", endpoints=_CDR_ENDPOINTS),
    Source(name="UCSC Xena", id_column="_PATIENT", endpoints=_CDR_ENDPOINTS),
    Source(
        name="GDC",
        id_column="cases.submitter_id",
        endpoints={"OS": ("demographic.vital_status", "diagnoses.days_to_last_follow_up")},
        death_time_column="demographic.days_to_death",
        primary_diagnosis_column="diagnoses.diagnosis_is_primary_disease",
    ),
    *(
        Source(
            name="GDC",
            id_column=name,
            endpoints={"OS": ("vital_status", "days_to_last_follow_up")},
            required_columns=("days_to_death",),
            death_time_column="days_to_death",
        )
        for name in ("case_submitter_id", "submitter_id")
    ),
    Source(
        name="MMP",
        id_column="case_id",
        endpoints={name: (f"{name}_censorship", f"{name}_survival_days") for name in ENDPOINTS},
    ),
    Source(
        name="Patho-Bench",
        id_column="case_id",
        endpoints={
            endpoint: (f"{prefix}_event", f"{prefix}_days")
            for endpoint, prefix in {"OS": "OS", "DSS": "DSS", "PFI": "PFS"}.items()
        },
        required_columns=("fold_0",),
    ),
    *(
        Source(
            name="GDC Biotab",
            id_column="bcr_patient_barcode",
            endpoints={"OS": ("vital_status", contact_column)},
            required_columns=(death_column,),
            death_time_column=death_column,
        )
        for contact_column, death_column in (
            ("last_contact_days_to", "death_days_to"),
            ("days_to_last_followup", "days_to_death"),
        )
    ),
    Source(
        name="cBioPortal",
        id_column="PATIENT_ID",
        endpoints={
            "OS": ("OS_STATUS", "OS_MONTHS"),
            "DSS": ("DSS_STATUS", "DSS_MONTHS"),
            "PFI": ("PFS_STATUS", "PFS_MONTHS"),
        },
        time_unit="months",
    ),
    Source(
        name="cBioPortal",
        id_column="Patient ID",
        endpoints={
            "OS": ("Overall Survival Status", "Overall Survival (Months)"),
            "DSS": ("Disease-specific Survival status", "Months of disease-specific survival"),
            "PFI": ("Progression Free Status", "Progress Free Survival (Months)"),
        },
        time_unit="months",
    ),
    Source(
        name="SurvPath",
        id_column="case_id",
        endpoints={
            "OS": ("censorship", "survival_months"),
            "DSS": ("censorship_dss", "survival_months_dss"),
            "PFI": ("censorship_pfi", "survival_months_pfi"),
        },
        time_unit="months",
        days_per_month=30,
        required_columns=("survival_months_dss",),
    ),
)


def _expand_choices(*parts: str) -> tuple[str, ...]:
    """Returns each non-empty concatenation of one `|`-separated choice from every part."""
    combinations = itertools.product(*(part.split("|") for part in parts))
    return tuple(filter(None, map("".join, combinations)))


# Column names of tables that match no `Source`.
ID_COLUMNS = (
    *_expand_choices("patient|case|subject|participant", "|id"),
    *(source.id_column for source in SOURCES),
)
FALLBACK_ID_COLUMNS = ("id", "pid")
SLIDE_ID_COLUMN = "slide_id"
_ENDPOINT_PREFIXES = {
    "OS": "os|overall survival|survival|surv",
    "DSS": "dss|disease specific survival",
    "PFI": "pfi|pfs|progression free survival|progression free interval",
}
_UNIT_SUFFIXES = "|".join(_expand_choices("|in ", "|".join(DAYS_PER_UNIT)))
TIME_COLUMNS = {
    name: _expand_choices(prefixes, "|time", _UNIT_SUFFIXES) + _expand_choices(prefixes, "time")
    for name, prefixes in _ENDPOINT_PREFIXES.items()
}
TIME_COLUMNS["OS"] += _expand_choices(
    "|time|time to event|duration|follow up|follow up time|fu time", f"|{_UNIT_SUFFIXES}"
)
EVENT_COLUMNS = {
    name: (*_expand_choices(prefixes, "event|status"), name)
    for name, prefixes in _ENDPOINT_PREFIXES.items()
}
EVENT_COLUMNS["OS"] += _expand_choices(
    "event|status|vital status|event observed|death|dead|died|deceased"
)
EVENT_COLUMNS["OS"] += _expand_choices(
    "censored|is censored|censorship|cnsr|censor|cens|censoring|alive"
)
VITAL_STATUS_COLUMNS = _expand_choices("vital status|death|dead|died|deceased|alive|survived")
"""The status columns whose event is death from any cause."""

# These patterns are searched in a name's lower-case words, as `split_words` returns them.
_ENDPOINT_SUFFIX = r"(time|status|event|days|months|years)?\b"
ENDPOINT_PATTERNS = {
    "DSS": rf"\b[cd]ss{_ENDPOINT_SUFFIX}|(disease|cancer|cause) ?(specific|related)",
    "PFI": rf"\bpf[is]{_ENDPOINT_SUFFIX}|progress",
    "disease-free survival": rf"\b(df[is]|[emr]fs|dmfs){_ENDPOINT_SUFFIX}|(disease|event) ?free",
    "recurrence": r"recur|relapse|metasta",
    "OS": rf"\bos{_ENDPOINT_SUFFIX}|overall",
}
"""The first match gives a column's endpoint. Only those in `ENDPOINTS` can be selected."""
UNIT_PATTERNS = {
    "days": r"days\b|\bday\b",
    "weeks": r"weeks\b|\b(week|wks?)\b",
    "months": r"months\b|\b(month|mos?|mths?)\b",
    "years": r"years\b|\b(year|yrs?)\b",
}
SURVIVAL_TIME_PATTERN = r"surv|death|event|\b(os|[cd]ss)\b"
"""Matches a time column that ends at death, even if `FOLLOW_UP_PATTERN` matches too."""
FOLLOW_UP_PATTERN = r"follow|\bfu\b|last|contact|visit"
"""Matches a time column that may end at the last visit before death."""
DEATH_PATTERN = r"death|dead|\bdied|deceased|\bdod\b"

DEATH_TIME_COLUMNS = (
    *_expand_choices("|".join(DAYS_PER_UNIT), "to death"),
    *_expand_choices("death|death time|time to death", _UNIT_SUFFIXES),
    "death_days_to",
)
CONTACT_TIME_COLUMNS = (
    *_expand_choices("|".join(DAYS_PER_UNIT), "to last", "follow up|contact"),
    "last_contact_days_to",
)


def _expand_date_names(events: str) -> tuple[str, ...]:
    return _expand_choices(events, "date") + _expand_choices("date|date of", events)


START_DATE_COLUMNS = _expand_date_names("diagnosis|dx|surgery|start")
CONTACT_DATE_COLUMNS = _expand_date_names("last contact|last follow up|last seen|follow up|end")
CONTACT_DATE_COLUMNS += ("last contact", "last follow up")
DEATH_DATE_COLUMNS = _expand_date_names("death")

COVARIATE_ALIASES = {
    "age": (
        "age_at_index",
        "demographic.age_at_index",
        "age_at_initial_pathologic_diagnosis",
        "Diagnosis Age",
    ),
    "stage": (
        "ajcc_pathologic_stage",
        "diagnoses.ajcc_pathologic_stage",
        "ajcc_pathologic_tumor_stage",
        "Neoplasm Disease Stage American Joint Committee on Cancer Code",
        "tumor_stage",
    ),
    **dict.fromkeys(
        ("sex", "gender"),
        _expand_choices("|demographic.", "sex_at_birth")
        + _expand_choices("|demographic.", "gender"),
    ),
}
"""The exports' column names for the short names in --covariates, --subgroups and --where."""

MISSING_VALUES = frozenset(
    _expand_choices(
        "-|--|'--|\N{EN DASH}|\N{EM DASH}|?|.|na|n/a|n.a.|nan|<na>|null|#n/a|unknown|missing|"
        "not reported|not available|not applicable|not evaluated|discrepancy"
    )
) | {""}
BIOTAB_MISSING_VALUE = "[Completed]"
