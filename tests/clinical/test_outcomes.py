import datetime
import random
import re

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dcmil_jax import InputError
from dcmil_jax.clinical.cohort import read_cohort
from dcmil_jax.config import CohortConfig
from tests.clinical.conftest import get_outcomes

EXPECTED = {"A": (365, True), "B": (730, False)}
DATE_ROWS = "\nA,1,2021-01-01,2021-06-01,2022-01-01\nB,0,2021-01-01,2023-01-01,"
VISIT_HEADER = "id,status,days_to_last_follow_up,days_to_death"


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("id,event,follow_up_days,days_to_death\nA,1,100,365\nB,0,730,", {}),
        ("id,event,follow_up_years,months_to_death\nA,1,,12\nB,0,2,", {}),
        ("id,event,time_days,days_to_death\nA,1,,365\nB,0,730,", {}),
        (f"{VISIT_HEADER}\nA,1,9,365\nB,0,730,", {"time_column": "days_to_last_follow_up"}),
        ("id,event,os_days,days_to_death\nA,1,365,365\nB,0,730,900", {}),
        ("id,event,os_days,date_of_death\nA,1,365,2020-01-01\nB,0,730,", {}),
        ("id,event,days,exitus\nA,1,9,365\nB,0,730,", {"death_column": "exitus"}),
        (
            "id,event,pfs_days,days_to_death\nA,1,365,500\nB,0,730,",
            {"event_column": "event", "time_column": "pfs_days"},
        ),
        (f"id,event,op,seen,death_date{DATE_ROWS}", {"start_column": "op", "time_column": "seen"}),
        (f"{VISIT_HEADER}\nA,Alive,9,\nA,Dead,,365\nB,Alive,730,\nB,Alive,30,", {}),
        (
            "id,dead,dx_date,last_contact\nA,0,2021-01-01,2021-03-01\nA,1,,2022-01-01\n"
            "B,0,2021-01-01,2023-01-01",
            {},
        ),
    ],
)
def test_dead_patients_have_their_time_of_death(parse_cohort, text, flags):
    assert get_outcomes(parse_cohort(text, **flags)) == EXPECTED


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        (f"id,event,dx_date,last_contact,DOD{DATE_ROWS}", {"death_column": "DOD"}),
        (f"id,event,dx_date,last_contact,Sterbedatum{DATE_ROWS}", {"death_column": "Sterbedatum"}),
        ("id,event,follow_up_days,died_on\nA,1,365,2020-01-01\nB,0,730,", {"death_column": "none"}),
        ("id,event,days,days_to_death\nA,1,9,365\nB,0,730,", {"death_column": "days_to_death"}),
        (
            "id,event,op,seen\nA,1,2021-01-01,2022-01-01\nB,0,2021-01-01,2023-01-01",
            {"start_column": "op", "time_column": "seen"},
        ),
    ],
)
def test_error_suggests_the_flags_that_select_the_time_columns(parse_cohort, text, flags):
    with pytest.raises(InputError, match=" ".join(f"--{name}={flags[name]}" for name in flags)):
        parse_cohort(text)
    assert get_outcomes(parse_cohort(text, **flags)) == EXPECTED


def create_rows(*row_groups):
    rows = [row for row, row_count in row_groups for _ in range(row_count)]
    return "".join(f"\nP{index},{row}" for index, row in enumerate(rows))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,days,event\nA,50000,1\nB,5,0", r"more than 60 years \(first: '50000' in row 2"),
        ("id,months,event\nA,1200,1\nB,5,0", "--time_unit if they are not months"),
        ("id,days,event\nA,9999,1\nB,5,0", "code for a missing time"),
        ("id,dead,dx_date,last_contact\nA,0,2020-01-01,2099-12-31", "more than 60 years"),
        (
            f"{VISIT_HEADER}\nA,Dead,,365\nA,Alive,400,",
            r"conflicting values of 'status' \(first: A",
        ),
        ("id,days,event" + create_rows((",0", 4), ("5,0", 2), ("5,1", 3)), "4 of 6 censored"),
        ("id,days,event" + create_rows(("0,0", 4), ("5,1", 3)), "4 of 4 censored"),
        ("id,days,event" + create_rows((",1", 4), ("5,0", 3)), "4 of 4 patients with an event"),
        ("id,days,event" + create_rows(("5,", 4), ("5,1", 3)), "every known value of 'event'"),
    ],
)
def test_impossible_or_biased_outcomes_are_rejected(parse_cohort, text, message):
    with pytest.raises(InputError, match=message):
        parse_cohort(text)


def test_times_that_are_missing_regardless_of_status_are_only_excluded(parse_cohort):
    rows = create_rows((",0", 4), ("5,0", 2), (",1", 4), ("5,1", 2))
    assert len(parse_cohort(f"id,days,event{rows}").excluded) == 8


# The property test writes one cohort in many spellings.
TIME_DAYS = [91, 427, 1001, 1099, 2555, 735, 3010, 14]
EVENTS = [True, False, False, True, False, False, True, False]
# About 4 in 10 spellings are ambiguous by design, and need the flag that the error names.
MIN_READ_FRACTION = 0.5
ID_FORMATS = ["P{:03}", "{:03}", "{}e3", "TCGA-AA-{:04}", "Müller {}", "{}.0"]
ID_NAMES = ["patient_id", "Patient ID", "case", "ID", "subjectId"]
DEAD_ALIVE_WORDS = [
    *(("Dead", "Alive"), ("DECEASED", "living"), ("0: Dead", "1: Alive"), ("1:DEAD", "0:ALIVE")),
    *(("Dead (2)", "Alive (1)"), ("died", "censored"), ("0 = verstorben", "1 = lebt")),
]
YES_NO_WORDS = [
    ("1", "0"),
    ("1.0", "0.0"),
    ("yes", "no"),
    ("TRUE", "FALSE"),
    ("Y", "N"),
    ("0: Yes", "1: No"),
]
DEAD_NAMES = ["event", "dead", "Died", "death_event", "status", "OS", "isDeceased"]
ALIVE_NAMES = ["alive", "survived", "Censored", "is_living", "survivor", "event-free", "not dead"]
LEGENDS = [
    *("status ({dead}=dead, {alive}=alive)", "status ({alive}=alive)", "OS [dead={dead}]"),
    *("Status {alive}: alive {dead}: dead", "status ({dead} dead, {alive} alive)"),
    *("death ({dead}=yes)", "alive ({alive}=yes; {dead}=no)", "censor ({dead}=event)"),
]
DATE_FORMATS = ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d-%b-%Y", "%Y%m%d", "%B %d, %Y"]


def spell_status(rng):
    """Returns the column name, and the cells of a dead and of a living patient."""
    match rng.choice(["word", "dead", "alive", "legend"]):
        case "word":
            return rng.choice(DEAD_NAMES + ALIVE_NAMES), *rng.choice(DEAD_ALIVE_WORDS)
        case "dead":
            return rng.choice(DEAD_NAMES), *rng.choice(YES_NO_WORDS)
        case "alive":
            return rng.choice(ALIVE_NAMES), *reversed(rng.choice(YES_NO_WORDS))
    dead, alive = rng.choice(["01", "10", "12", "21"])
    return rng.choice(LEGENDS).format(dead=dead, alive=alive), dead, alive


def spell_times(rng):
    """Returns the time columns by name, and the flags that describe them.

    In some layouts the dead were last seen before death.
    """
    times = pd.Series(TIME_DAYS)
    if rng.random() < 0.6:
        unit, days = rng.choice([("days", 1), ("weeks", 7), ("months", 365 / 12), ("years", 365)])
        decimal_mark = rng.choice(".,")
        columns = {}
        name = rng.choice(["time_{}", "OS ({})", "Follow-up in {}", "survival.{}", "time"])
        death_name = rng.choice(["{}_to_death", "Time to death ({})", "{} until death"])

        def format_time(time):
            return f"{time / days:.10g}".replace(".", decimal_mark)

    else:
        start, date_format = datetime.date(2005, 3, rng.randint(1, 28)), rng.choice(DATE_FORMATS)

        def format_time(time):
            return (start + datetime.timedelta(time)).strftime(date_format)

        unit, columns = "", {rng.choice(["diagnosis_date", "Date of surgery"]): format_time(0)}
        name = rng.choice(["last_contact_date", "Last follow-up"])
        death_name = rng.choice(["death_date", "Date of death", "DOD", "exitus"])
    flags = {"time_column": name.format(unit), "time_unit": unit or None}
    if re.search("ollow|last", name) and rng.random() < 0.6:
        flags["death_column"] = death_name.format(unit)
        columns[death_name.format(unit)] = times.map(format_time).where(
            EVENTS, rng.choice(["", "NA"])
        )
        times = times.mask(EVENTS, times // 2)
    return columns | {name.format(unit): times.map(format_time)}, flags


def test_every_spelling_of_a_cohort_is_read_correctly_or_rejected(tmp_path):
    were_read = []

    @settings(max_examples=250, derandomize=True, deadline=None, database=None)
    @given(st.integers(0, 2**32))
    def check_spelling(seed):
        rng = random.Random(seed)
        patient_ids = list(map(rng.choice(ID_FORMATS).format, range(len(EVENTS))))
        status_name, dead, alive = spell_status(rng)
        statuses = [dead if event else alive for event in EVENTS]
        time_columns, flags = spell_times(rng)
        flags["event_value"] = (dead,)
        table = pd.DataFrame(
            {rng.choice(ID_NAMES): patient_ids, status_name: statuses} | time_columns
        )
        table = table[rng.sample(list(table), table.shape[1])].sample(
            frac=1, random_state=rng.randrange(99)
        )
        table.to_csv(tmp_path / "t.csv", sep=rng.choice(",;\t"), index=rng.random() < 0.2)
        try:
            cohort = read_cohort(tmp_path / "t.csv", CohortConfig(event_column=status_name))
        except InputError as error:
            assert any(f"--{name}" in str(error) for name in flags)
            cohort = read_cohort(
                tmp_path / "t.csv", CohortConfig(event_column=status_name, **flags)
            )
            were_read.append(False)
        else:
            were_read.append(True)
        patients = cohort.patients.set_index("patient_id")
        assert sorted(patients.index) == sorted(patient_ids)
        assert patients.event[patient_ids].tolist() == EVENTS
        assert patients.time_days[patient_ids].tolist() == pytest.approx(TIME_DAYS, abs=1e-3)

    check_spelling()
    assert sum(were_read) >= MIN_READ_FRACTION * len(were_read)
