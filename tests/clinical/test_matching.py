import pytest

from dcmil_jax import InputError
from dcmil_jax.clinical.matching import match_slides
from dcmil_jax.config import CohortConfig

HEADER = "patient_id,time_days,event"
CONFIG = CohortConfig()
DIAGNOSTIC, FROZEN, NORMAL = (
    f"TCGA-AA-0001-{suffix}.f0" for suffix in ("01Z-00-DX1", "01A-01-TS1", "11Z-00-DX1")
)


def test_slides_match_by_stem_or_barcode_and_the_others_are_excluded(parse_cohort):
    cohort = parse_cohort(f"{HEADER}\nTCGA-AA-0001,5,1\nP.1,6,0\nP1,7,0\nP2,,1\nP3,8,1\nJosé,9,0")
    slide_ids = [DIAGNOSTIC.lower(), "P.1", "P10", "P2", "P3", "jose\u0301"]
    matching = match_slides(slide_ids, cohort, CONFIG, {"P3": "no tissue"})
    assert matching.slides_by_patient == {
        "José": [slide_ids[5]],
        "P.1": ["P.1"],
        "TCGA-AA-0001": [slide_ids[0]],
    }
    assert matching.patients.patient_id.to_dict() == dict(enumerate(matching.slides_by_patient))
    assert set(map(tuple, matching.excluded.to_numpy())) == {
        ("", "P10", "not in the clinical table"),
        ("P1", "", "no slide"),
        ("P2", "", "no time"),
        ("P2", "P2", "no time"),
        ("P3", "", "no usable slide"),
        ("P3", "P3", "no tissue"),
    }


def test_slide_id_column_matches_with_or_without_extension(parse_cohort):
    rows = "A,5,1,d/s.1.svs,HE\nA,5,1,s.2,HE\nA,5,1,absent,HE\nA,5,1,k,Ki67\nB,6,0,,HE"
    cohort = parse_cohort(f"{HEADER},slide_id,stain\n{rows}", where=("stain=HE",))
    matching = match_slides(["s.2", "s.1", "s", "B", "k"], cohort, CONFIG)
    assert matching.slides_by_patient == {"A": ["s.1", "s.2"]}
    reasons = dict(zip(matching.excluded.slide_id, matching.excluded.reason, strict=True))
    assert reasons["absent"] == "no file of this slide"
    assert "k" not in reasons
    assert matching.filtered_slide_count == 1


def test_slides_of_patients_outside_where_are_counted_and_not_listed(parse_cohort):
    cohort = parse_cohort(f"{HEADER},type\nA,5,1,x\nB,6,0,y\nC,7,0,y", where=("type=x",))
    config = CohortConfig(where=("type=x",))
    matching = match_slides(["A", "B", "C", "D"], cohort, config)
    assert matching.excluded.to_numpy().tolist() == [["", "D", "not in the clinical table"]]
    assert matching.filtered_slide_count == 2
    with pytest.raises(InputError, match="All 2 slides are outside --where=type=x"):
        match_slides(["B", "C"], cohort, config)


@pytest.mark.parametrize(
    ("samples", "expected_reasons"),
    [
        (
            ["AA-0001-01", "AA-0001-02", "AA-0002-01", "AA-0003-06"],
            {"AA-0001-02": "recurrence", "AA-0003-06": "metastasis"},
        ),
        # EE is a site of the melanoma project.
        (["EE-0001-01", "EE-0001-06", "EE-0002-01", "EE-0003-06"], {"EE-0001-06": "metastasis"}),
        (["AA-0001-01", "AA-0001-06", "AA-0002-06", "AA-0003-06"], {"AA-0001-06": "metastasis"}),
    ],
)
def test_secondary_tumors_are_never_pooled_with_the_primary_tumor(samples, expected_reasons):
    slide_ids = [f"TCGA-{sample}Z-00-DX1" for sample in samples]
    excluded = match_slides(slide_ids, None, CONFIG).excluded
    assert {
        row.slide_id[5:15]: row.reason.split()[0] for row in excluded.itertuples()
    } == expected_reasons
    assert match_slides(slide_ids, None, CohortConfig(all_slide_types=True)).excluded.empty


def test_excluded_diagnostic_metastasis_does_not_exclude_frozen_primary_tumors():
    slide_ids = [FROZEN, "TCGA-AA-0002-01A-01-TS1", "TCGA-AA-0003-06Z-00-DX1"]
    assert match_slides(slide_ids, None, CONFIG).excluded.slide_id.tolist() == slide_ids[2:]


@pytest.mark.parametrize("slide_id", [DIAGNOSTIC[:23], DIAGNOSTIC[:12]])
def test_truncated_barcode_matches_the_full_file_name_in_the_table(parse_cohort, slide_id):
    matching = match_slides(
        [slide_id],
        parse_cohort(f"{HEADER},slide_id\n{DIAGNOSTIC[:12]},5,1,{DIAGNOSTIC}.svs"),
        CONFIG,
    )
    assert matching.slides_by_patient == {DIAGNOSTIC[:12]: [slide_id]}
    assert matching.excluded.empty


def test_slide_assigned_to_two_patients_is_rejected(parse_cohort):
    with pytest.raises(InputError, match="'s' to both A and B"):
        match_slides(["s"], parse_cohort(f"{HEADER},slide_id\nA,5,1,s\nB,6,0,s.svs"), CONFIG)


def test_no_match_error_shows_a_slide_id_and_a_patient_id(parse_cohort):
    with pytest.raises(InputError, match=r"'scan_1'.*'A'"):
        match_slides(["scan_1"], parse_cohort(f"{HEADER}\nA,5,1"), CONFIG)


def test_normal_slides_are_excluded_and_frozen_slides_only_if_any_is_diagnostic():
    def get_matched_slides(slide_ids, config=CONFIG):
        return match_slides(slide_ids, None, config).slides_by_patient[DIAGNOSTIC[:12]]

    assert get_matched_slides([DIAGNOSTIC, FROZEN, NORMAL]) == [DIAGNOSTIC]
    assert get_matched_slides([FROZEN, NORMAL]) == [FROZEN]
    assert (
        len(get_matched_slides([DIAGNOSTIC, FROZEN, NORMAL], CohortConfig(all_slide_types=True)))
        == 3
    )
    with pytest.raises(InputError, match="--all_slide_types"):
        get_matched_slides([NORMAL])
