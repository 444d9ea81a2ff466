import pytest

from dcmil_jax import InputError

ALL_ENDPOINTS = (
    "id,os_days,os_status,dss_days,dss_status,pfs_days,pfs_status,dfs_days,dfs_status,x,vital_status"
    "\nA,5,1,5,0,3,1,3,1,1,Dead"
)


@pytest.mark.parametrize(
    ("text", "flags", "endpoint", "columns"),
    [
        ("id,days,event\nA,5,1", {}, None, ("event", "days")),
        ("id,days,event\nA,5,1", {"endpoint": "OS"}, "OS", ("event", "days")),
        ("id,days,vital_status\nA,5,Dead", {}, "OS", ("vital_status", "days")),
        ("id,dss_days,dss_event\nA,5,1", {}, "DSS", ("dss_event", "dss_days")),
        (ALL_ENDPOINTS, {"event_column": "os_status"}, "OS", ("os_status", "os_days")),
        (ALL_ENDPOINTS, {"endpoint": "PFI"}, "PFI", ("pfs_status", "pfs_days")),
        (ALL_ENDPOINTS, {"event_column": "dss_status"}, "DSS", ("dss_status", "dss_days")),
        (ALL_ENDPOINTS, {"time_column": "pfs_days"}, "PFI", ("pfs_status", "pfs_days")),
    ],
)
def test_endpoint_and_its_columns_are_found(parse_cohort, text, flags, endpoint, columns):
    cohort = parse_cohort(text, **flags)
    assert (cohort.endpoint, cohort.outcome_columns) == (endpoint, columns)


@pytest.mark.parametrize(
    ("event_column", "time_column", "flag", "expected"),
    [
        ("dss_status", "os_days", None, "DSS"),
        ("dfs_status", "dfs_days", None, None),
        ("os_status", "pfs_days", None, None),
        ("x", "os_days", None, None),
        ("x", "os_days", "DSS", "DSS"),
    ],
)
def test_explicit_columns_name_an_endpoint_only_if_it_is_known(
    parse_cohort, event_column, time_column, flag, expected
):
    flags = {"event_column": event_column, "time_column": time_column, "endpoint": flag}
    assert parse_cohort(ALL_ENDPOINTS, **flags).endpoint == expected


@pytest.mark.parametrize(
    "flags",
    [
        {"endpoint": "OS", "event_column": "dss_status"},
        {"endpoint": "DSS", "event_column": "vital_status"},
        {"endpoint": "PFI", "time_column": "os_days"},
        {"endpoint": "PFI", "event_column": "dfs_status", "time_column": "dfs_days"},
    ],
)
def test_endpoint_that_the_columns_contradict_is_rejected(parse_cohort, flags):
    with pytest.raises(InputError, match=f"--endpoint={flags['endpoint']} contradicts"):
        parse_cohort(ALL_ENDPOINTS, **flags)


def test_several_endpoints_without_overall_survival_require_the_flag(parse_cohort):
    with pytest.raises(InputError, match=r"DSS and PFI.*--endpoint"):
        parse_cohort("id,dss_days,dss_event,pfs_days,pfs_event\nA,5,1,3,1")
