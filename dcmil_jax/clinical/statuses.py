"""Parses a status column into events.

The most specific evidence decides: `--event_value`, then a word in the cell ("0: Dead"), then a
legend in the column name ("status (0=alive)"), then the name itself (`dead`, `survived`).
"""

import re
from collections.abc import Sequence

import pandas as pd

from dcmil_jax.clinical import values
from dcmil_jax.clinical.tables import format_values
from dcmil_jax.config import CohortConfig
from dcmil_jax.errors import InputError

_UNKNOWN_STATUSES = ("-1", "none")
_BOOLEANS_BY_WORD = {
    **dict.fromkeys(("yes", "y", "true", "t"), True),
    **dict.fromkeys(("no", "n", "false", "f"), False),
}
_EVENTS_BY_WORD = {
    **dict.fromkeys(("dead", "deceased", "died", "death", "event", "dead with tumor"), True),
    **dict.fromkeys(("progression", "progressed", "recurred", "recurred/progressed"), True),
    **dict.fromkeys(("alive", "living", "survived", "censored", "no event"), False),
    **dict.fromkeys(("lost to follow-up", "lost to follow up", "alive or dead tumor free"), False),
    **dict.fromkeys(("diseasefree", "disease free", "progressionfree", "progression free"), False),
}
_CODED_STATUSES = (
    re.compile(r"(?P<code>\d) ?[-:=.,( ] ?(?P<word>[^\d)]+)\)?"),  # 1:DECEASED
    re.compile(r"(?P<word>\D+?) ?[-:=( ] ?(?P<code>\d)\)?"),  # Dead (1)
)
# These are searched in the words of the column name.
_EVENT_NAME = r"dead|death|died|deceased|mortal|event|progress|recur|relapse|metasta"
_NO_EVENT_NAME = r"censored|censorship|cnsr|alive|living|surviv(ed|or|ing|es)"
_AMBIGUOUS_NAME = r"cens(or|oring)?\b|uncensored|\b(not?|non|without|never)\b|free\b|\blive|\blife"
_ENDPOINT_NAME = r"(\w+ ?free )?surv(ival)?\b|\w+ ?free (?=status|interval|event)"
_NEUTRAL_NAME = r"status|\b(os|[cd]ss|[dp]f[is]|rfs)\b"


def parse_events(cells: pd.Series, event_values: Sequence[str]) -> pd.Series:
    """Returns 1 for an event, 0 for censored and NaN for unknown.

    If `event_values` is not empty, those are events and any other known status is censored.
    """
    column = str(cells.name)
    statuses = values.mask_missing_values(cells).map(values.normalize_text, na_action="ignore")
    statuses = statuses.astype(object).mask(statuses.isin(_UNKNOWN_STATUSES))
    distinct_statuses = sorted(statuses.dropna().unique())
    examples = ", ".join(distinct_statuses[:8])
    if event_values:
        is_event = statuses.isin(list(map(values.normalize_text, event_values)))
        if not is_event.any():
            raise InputError(
                f"--event_value={','.join(event_values)} is not in {column!r} ({examples})."
            )
        return is_event.astype(float).where(statuses.notna()).rename(column)

    events_by_status = _create_coding(column)
    for status in distinct_statuses:
        code, word = _split_code(status)
        if code and word in events_by_status:
            event = events_by_status[status] = events_by_status[word]
            if code in ("0", "1") and events_by_status.get(code) != event:
                # The cells contradict the usual codes, so a code without its word is ambiguous.
                events_by_status.pop("0", None)
                events_by_status.pop("1", None)
    events = statuses.map(events_by_status).astype(float)
    is_invalid = statuses.notna() & events.isna()
    if statuses[is_invalid].isin(["0", "1", *_BOOLEANS_BY_WORD]).all():
        problem = "could mean an event or censored in a column of that name"
    else:
        problem = "are not 0/1, yes/no or Alive/Dead"
    values.raise_on_invalid_cells(
        cells,
        is_invalid,
        problem,
        f"The column contains {examples}. Set --event_value to those that mean an event, "
        "or --event_column to another column.",
    )
    return events.rename(column)


def describe_event_coding(column: str, config: CohortConfig) -> str:
    if config.event_value:
        return f"{column}, where {format_values(config.event_value)} is an event"
    return f"{column}, where 1 is no event" if _create_coding(column).get("1") is False else column


def _split_code(status: str) -> tuple[str | None, str]:
    """Returns the digit, if there is one, and the word of a status such as `1:deceased`."""
    for pattern in _CODED_STATUSES:
        if match := pattern.fullmatch(status):
            return match["code"], match["word"].strip()
    return None, status


def _create_coding(column: str) -> dict[str, bool]:
    """Returns whether each status is an event. A status that is ambiguous in `column` is absent."""
    name, legend = _split_legend(column)
    events_by_status = dict(_EVENTS_BY_WORD)
    is_yes_event, is_one_event = _infer_polarity(name)
    if is_yes_event is not None:
        events_by_status |= {
            word: is_yes == is_yes_event for word, is_yes in _BOOLEANS_BY_WORD.items()
        }
    if not legend:
        # A remaining digit belongs to a legend in another form, as in "status (0 dead, 1 alive)".
        if is_one_event is not None and not re.search(r"(?<!\d)[01](?!\d)", name):
            events_by_status |= {"1": is_one_event, "0": not is_one_event}
        return events_by_status

    events_by_code = {}
    for left, right in legend:
        is_word_first = left in _EVENTS_BY_WORD or right.isdigit()
        code, word = (right, left) if is_word_first else (left, right)
        if word not in events_by_status:
            return dict(_EVENTS_BY_WORD)
        events_by_code[code] = events_by_status[word]
    for code, other_code in (("0", "1"), ("1", "0"), ("yes", "no"), ("no", "yes")):
        if events_by_code.keys() == {code}:
            events_by_code[other_code] = not events_by_code[code]
    if any(_BOOLEANS_BY_WORD.get(code) is not None for code in events_by_code):
        return _EVENTS_BY_WORD | events_by_code
    if "1" in events_by_code and events_by_code["1"] != is_yes_event:
        # TRUE could stand for 1, or answer the name.
        events_by_status = dict(_EVENTS_BY_WORD)
    return events_by_status | events_by_code


def _split_legend(column: str) -> tuple[str, list[tuple[str, str]]]:
    """Splits `dead (1=yes, 0=no)` into `dead` and the pairs (1, yes) and (0, no)."""
    text = re.sub(r"0 ?/ ?1|1 ?/ ?0|\b(yes ?/ ?no|y ?/ ?n)\b", "", column, flags=re.IGNORECASE)
    name_parts, legend = [], []
    for part in re.split(r"[,;/()\[\]]|\s(?=\w+ ?=|\d ?:)", text):
        left, *right = map(
            values.normalize_text, re.split(r"=|(?<=\d) ?:|: ?(?=\d)", part, maxsplit=1)
        )
        if right:
            legend.append((left, right[0]))
        else:
            name_parts.append(part)
    return values.split_words(" ".join(name_parts)), legend


def _infer_polarity(name: str) -> tuple[bool | None, bool | None]:
    """Returns whether yes, and whether 1, is an event under `name`. None means ambiguous."""
    qualifiers = re.sub(_ENDPOINT_NAME, " ", name)
    names_endpoint = qualifiers != name
    names_event = bool(re.search(_EVENT_NAME, qualifiers))
    names_no_event = bool(re.search(_NO_EVENT_NAME, qualifiers))
    if re.search(_AMBIGUOUS_NAME, qualifiers) or (names_event and names_no_event):
        return None, None
    if names_event or names_no_event:
        return names_event, names_event
    is_neutral = bool(re.search(_NEUTRAL_NAME, qualifiers))
    if names_endpoint:  # Yes under `survival status`, and 1 under `survival`, may mean alive.
        return None, True if is_neutral else None
    # By convention 1 is the event, whereas yes answers a question that only the name states.
    return True if is_neutral else None, True
