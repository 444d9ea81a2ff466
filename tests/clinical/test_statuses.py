import pandas as pd
import pytest

from dcmil_jax import InputError
from dcmil_jax.clinical.statuses import parse_events


@pytest.mark.parametrize(
    ("column", "dead", "alive"),
    [
        ("status", "0: Dead", "1: Alive"),
        ("status", "Deceased (2)", "Living (1)"),
        ("alive", "0 - No", "1 - Yes"),
        ("DSS_STATUS", "1:DEAD WITH TUMOR", "0:ALIVE OR DEAD TUMOR FREE"),
        ("status (0=alive)", "1", "0"),
        ("status (0=dead)", "0", "1"),
        ("Status: 1=alive 2=dead", "2", "1"),
        ("status [dead=0, alive=1]", "0", "1"),
        ("status (D=dead; A=alive)", "D", "A"),
        ("Death (1=yes, 2=no)", "1", "2"),
        ("Alive (1=yes)", "0", "1"),
        ("Dead (0/1)", "1", "0"),
        ("censored (1=dead)", "1", "0"),
        ("survived", "no", "yes"),
        ("isLiving", "FALSE", "TRUE"),
        ("survival_status", "1", "0"),
        ("Progression Free Status", "1", "0"),
        ("outcome", "1", "0"),
    ],
)
def test_words_legends_and_names_determine_the_event(column, dead, alive):
    assert parse_events(pd.Series([dead, alive], name=column), ()).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("column", "statuses"),
    [
        ("status", ["0: Verstorben", "1: Lebt"]),
        ("status", ["0: Dead", "1"]),
        ("status (0=tot)", ["0", "1"]),
        ("status (0 dead, 1 alive)", ["0", "1"]),
        ("status (0=alive)", ["0", "9"]),
        ("survival", ["0", "1"]),
        ("survival status", ["yes", "no"]),
        ("event free", ["0", "1"]),
        ("not dead", ["0", "1"]),
        ("dead or alive", ["0", "1"]),
        ("lebt", ["yes", "no"]),
    ],
)
def test_ambiguous_status_requires_event_value(column, statuses):
    cells = pd.Series(statuses, name=column)
    with pytest.raises(InputError, match="--event_value"):
        parse_events(cells, ())
    assert parse_events(cells, statuses[:1]).tolist() == [1, 0]
