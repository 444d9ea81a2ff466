"""Accounts for every patient of the clinical table, as a table and as a flow diagram."""

import itertools

import pandas as pd
from matplotlib.figure import Figure

from dcmil_jax.evaluation.calibrator import find_patients_without_risk
from dcmil_jax.report.privacy import categorize_reason
from dcmil_jax.report.results import Evaluation

_LINE_HEIGHT_INCHES = 0.17
_STEP_X, _EXCLUSION_X = 0.22, 0.45
_BOX_STYLE = {"boxstyle": "square,pad=0.5", "facecolor": "white", "linewidth": 0.8}


def create_flow_table(evaluation: Evaluation) -> pd.DataFrame:
    """Returns step,patients,is_exclusion. Each step is the previous one minus those between."""
    inputs, patient_count = evaluation.inputs, len(evaluation.inputs.patients)
    # A patient who has an excluded slide may still be in the study through another slide.
    excluded = inputs.excluded.fillna("")
    excluded = excluded[~excluded["patient_id"].isin(["", *inputs.patients["patient_id"]])]
    # A patient's own row has an empty slide_id, so it precedes the rows of their slides.
    reasons = excluded.sort_values("slide_id").drop_duplicates("patient_id")["reason"]
    exclusions = {"outside --where": inputs.filtered_patient_count}
    exclusions |= reasons.map(categorize_reason).value_counts().to_dict()
    unscored_count = len(find_patients_without_risk(inputs.fold_predictions))
    records = [
        ("In the clinical table", patient_count + sum(exclusions.values()), False),
        *((reason, count, True) for reason, count in exclusions.items()),
        ("With an outcome and images", patient_count, False),
        ("no finite risk", unscored_count, True),
        ("not tested by any fold", patient_count - len(evaluation.patients) - unscored_count, True),
        ("Evaluated", len(evaluation.patients), False),
    ]
    table = pd.DataFrame(records, columns=["step", "patients", "is_exclusion"])
    return table[table["patients"] > 0].reset_index(drop=True)


def plot_patient_flow(evaluation: Evaluation, table: pd.DataFrame) -> Figure:
    """Draws the steps from top to bottom, with the exclusions to their right."""
    boxes: list[tuple[bool, list[str]]] = []
    for is_exclusion, rows in itertools.groupby(table.itertuples(), lambda row: row.is_exclusion):
        lines = [f"{row.step}: {row.patients:,}" for row in rows]
        boxes += [(True, ["Excluded", *lines])] if is_exclusion else [(False, [x]) for x in lines]
    last_lines = boxes[-1][1]
    last_lines.append(f"with {evaluation.metrics['events']:,} events")
    for group, rows in evaluation.patients.query("risk_group != ''").groupby("risk_group"):
        last_lines.append(f"{group} risk: {len(rows):,}, with {rows['event'].sum():,} events")

    # The y axis counts lines of text, from the top.
    heights = [len(lines) + 2.2 for _, lines in boxes]
    figure = Figure((6.0, _LINE_HEIGHT_INCHES * sum(heights) + 0.3), layout="constrained")
    axes = figure.subplots()
    axes.set(xlim=(0, 1), ylim=(sum(heights), 0))
    axes.set_axis_off()
    previous_step = None
    for (is_exclusion, lines), height, bottom in zip(
        boxes, heights, itertools.accumulate(heights), strict=True
    ):
        y = bottom - height / 2
        label = axes.annotate(
            "\n".join(lines),
            xy=(0.5, 0) if previous_step and not is_exclusion else (_STEP_X, y),
            xycoords=previous_step if previous_step and not is_exclusion else "data",
            xytext=(_EXCLUSION_X if is_exclusion else _STEP_X, y),
            textcoords="data",
            ha="left" if is_exclusion else "center",
            va="center",
            bbox=_BOX_STYLE,
            arrowprops={"arrowstyle": "<-", "shrinkB": 0} if previous_step else None,
        )
        if not is_exclusion:
            previous_step = label.get_bbox_patch()
    return figure
