import dataclasses
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from absl import flags as absl_flags

import dcmil_jax
from dcmil_jax import InputError, cli, registry
from dcmil_jax.commands.settings import create_settings
from dcmil_jax.evaluation.estimates import CONCORDANCE_RANGE, Summary
from dcmil_jax.evaluation.headline import headline
from dcmil_jax.pipeline.cross_validation import CrossValidator
from dcmil_jax.runtime import files
from dcmil_jax.slides.synthetic import write_demo_cohort
from dcmil_jax.tiles.store import open_store
from experiments import recipe, table1, table2, table3, table4
from experiments.tables import formats, layout, rows
from experiments.tables.cohorts import create_default_name
from tests.commands.fixtures import (
    FEATURE_FLAGS,
    SLIDE_FLAGS,
    read_fold_risks,
    write_feature_cohort,
)

REPOSITORY_ROOT = Path(__file__).parents[2]
TABLES = [module.TABLE for module in (table1, table2, table3, table4)]
PLACEHOLDER_INPUTS = {"clinical": __file__, "slides": __file__}


def read_paper_flags():
    flag_values = absl_flags.FlagValues()
    cli.define_flags(flag_values)
    flag_values(["", f"--flagfile={REPOSITORY_ROOT / 'experiments/paper.flags'}"])
    return cli.get_explicit_flags(flag_values)


def get_flags_by_row(table_rows, flags, **options):
    flags, options = PLACEHOLDER_INPUTS | flags, rows.RowOptions(**options)
    return {
        row.name: rows.get_model_flags(rows.create_row_settings(row, flags, options))
        for row in table_rows
    }


def create_csv_table(module, **arguments):
    return module.TABLE.create_table(**{"panels": False} | arguments).csv_table.set_index("row")


def assert_config_repeats_row(row_directory, output_directory):
    dcmil_jax.run(config=row_directory / "config.json", out=output_directory)
    actual, expected = map(read_fold_risks, (output_directory, row_directory))
    pd.testing.assert_series_equal(actual, expected, atol=1e-4)


def forbid_training(monkeypatch):
    monkeypatch.setattr(CrossValidator, "cross_validate", lambda *_: pytest.fail("trained again"))


@pytest.fixture(scope="module")
def feature_flags(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tables")
    return write_feature_cohort(directory / "cohort") | FEATURE_FLAGS | {"out": directory / "out"}


@pytest.fixture(scope="module")
def first_table(feature_flags):
    options = {"rows": "dcmil,ridge,patchgcn", "paper_cohort": "LIHC", "panels": True}
    return create_csv_table(table1, **feature_flags, **options)


@pytest.fixture(scope="module")
def slide_flags(tmp_path_factory):
    directory = tmp_path_factory.mktemp("slides")
    write_demo_cohort(directory, patient_count=24, seed=1, size=(384, 320))
    return {"clinical": directory / "clinical.csv", "slides": directory / "slides"} | SLIDE_FLAGS


@pytest.mark.parametrize("flags", [{}, read_paper_flags()], ids=["defaults", "paper"])
@pytest.mark.parametrize("table", TABLES, ids=lambda table: table.name)
def test_rows_differ_except_at_the_full_models_values(table, flags):
    keys = {n: files.compute_cache_key(f) for n, f in get_flags_by_row(table.rows, flags).items()}
    duplicate_names = {name for name in keys if keys[name] == keys["dcmil"]} - {"dcmil"}
    expected = {"table3": {"nb3", "s3"}, "table4": {"omega_1e-5", "s_1e-3"}}
    assert duplicate_names == expected.get(table.name, set())
    assert len(set(keys.values())) == len(keys) - len(duplicate_names)


def test_each_recipe_row_changes_one_default():
    defaults, *row_flags = get_flags_by_row(recipe.ROWS[:5], {}).values()
    changes = [[name for name in defaults if defaults[name] != flags[name]] for flags in row_flags]
    assert changes == [["mean_path"], ["sub_bag_size"], ["contrast_weight"], ["rotations"]]


def test_table1_has_every_model_and_the_papers_flags_affect_only_dcmil():
    defaults = get_flags_by_row(table1.TABLE.rows, {})
    paper_flags = get_flags_by_row(table1.TABLE.rows, read_paper_flags())
    assert {flags["model"] for flags in defaults.values()} == set(registry.SURVIVAL_MODELS)
    assert [name for name in defaults if defaults[name] != paper_flags[name]] == ["dcmil"]


def test_max_epochs_and_imagenet_override_the_rows_settings():
    options = {"max_epochs": 2, "imagenet": "resnet18"}
    flags_by_row = get_flags_by_row(table1.TABLE.rows, read_paper_flags(), **options)
    assert {flags["epochs"] for flags in flags_by_row.values()} == {2}
    assert flags_by_row["dcmil"]["encoder_epochs"] == (2,)
    encoders = [flags_by_row[name]["tile_features"] for name in ("wsisa", "mesonet", "dcmil")]
    assert encoders == ["pixels", "resnet18", None]


def test_sweep_applies_to_dcmil_rows_and_a_rows_own_flag_wins():
    table_rows = [*table1.TABLE.rows[-2:], table3.TABLE.rows[0], table2.TABLE.rows[5]]
    sweep = "soft_bag_size=2|4,epochs=3|8|9"
    flags_by_row = get_flags_by_row(table_rows, {"sweep": sweep, "weight_seed": 7}, max_epochs=5)
    assert {name: flags["sweep"] for name, flags in flags_by_row.items()} == {
        "ridge": (),
        "dcmil": ("soft_bag_size=2|4", "epochs=3|5"),
        "nb1": ("epochs=3|5",),
        "cox": ("epochs=3|5",),
    }
    assert flags_by_row["nb1"]["soft_bag_size"] == 1
    assert {flags["weight_seed"] for flags in flags_by_row.values()} == {7}


def test_paper_results_are_selected_by_row_and_cohort():
    expected = {"c_index": "0.669±0.017", "auc": "0.696±0.030"}
    assert table2.TABLE.get_paper_results("sb_tcl", "BLCA") == expected
    assert table3.TABLE.get_paper_results("nb4", "LIHC") == {"c_index": "0.704"}
    counts = [sum(bool(t.get_paper_results(row.name, "COAD")) for row in t.rows) for t in TABLES]
    assert counts == [6, 10, 9, 8]


def test_scripts_do_not_import_jax_before_configuring_its_environment():
    code = "import sys, experiments.table1, experiments.recipe; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=REPOSITORY_ROOT, check=True)


def test_row_equals_the_study_of_dcmil_run(first_table, feature_flags, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sksurv", None)  # Skips the report.
    dcmil_jax.run(**feature_flags | {"out": tmp_path})
    rows_directory = feature_flags["out"] / "table1" / "rows"
    expected = (tmp_path / "fold_predictions.csv").read_bytes()
    assert (rows_directory / "dcmil" / "fold_predictions.csv").read_bytes() == expected
    comparison = dcmil_jax.compare(runs=[tmp_path, rows_directory / "ridge"], out=tmp_path / "c")
    lower_bounds = first_table.loc["ridge", ["c_index_difference_low", "auc_difference_low"]]
    np.testing.assert_allclose(lower_bounds.astype(float), comparison.table["low"])
    values = first_table.loc["dcmil", ["c_index", "auc"]].astype(float)
    np.testing.assert_allclose(values, comparison.table["reference_value"])


def test_table_is_written_in_all_formats_with_its_panels(first_table, feature_flags):
    names = {path.name for path in (feature_flags["out"] / "table1").glob("*.*")}
    panels = {f"{stem}.{suffix}" for stem in ("roc", "kaplan_meier") for suffix in ("png", "pdf")}
    assert names == panels | {
        "cohort.json",
        "table1.csv",
        "table1_wide.csv",
        "table1.md",
        "table1.tex",
    }
    assert first_table.loc["patchgcn", "note"].startswith("not applicable")
    assert first_table.loc["wsisa", "note"] == "not run"
    assert list(first_table.filter(like="paper").loc["dcmil"]) == ["0.705±0.015", "0.745±0.012"]


def test_command_line_reuses_another_tables_rows(first_table, feature_flags, monkeypatch, capsys):
    forbid_training(monkeypatch)
    arguments = [f"--{name}={value}" for name, value in feature_flags.items()]
    monkeypatch.setattr(sys, "argv", ["table3", *arguments, "--rows=nb3,s2", "--nopanels"])
    monkeypatch.setattr(cli, "configure_environment", lambda _: None)
    table3.TABLE.run_script()
    assert "the same model as DC-MIL" in capsys.readouterr().out
    table = pd.read_csv(feature_flags["out"] / "table3" / "table3.csv", index_col="row")
    assert table.loc["nb3", "digest"] == first_table.loc["dcmil", "digest"]
    assert table.loc["nb3", "c_index"] == pytest.approx(first_table.loc["dcmil", "c_index"])
    assert "needs --slides or --tiles" in table.loc["s2", "note"]


def test_rows_that_differ_in_a_loss_weight_train_in_one_call(feature_flags, monkeypatch):
    sparsity_weights, cross_validate = [], CrossValidator.cross_validate

    def spy_on_cross_validate(validator, studies):
        sparsity_weights.append([item.hyperparameters.sparsity_weight for (item,) in studies])
        return cross_validate(validator, studies)

    monkeypatch.setattr(CrossValidator, "cross_validate", spy_on_cross_validate)
    table = create_csv_table(table4, **feature_flags, rows="s_2e-2,s_2e-4")
    assert sparsity_weights == [[2e-2, 2e-4]]
    assert table.loc[["s_2e-2", "s_2e-4"], "digest"].nunique() == 2


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ({"sweep": "weight_decay=0.01|0.1", "weight_seed": 3}, "weight_decay=0.01"),
        ({"protocol": "fixed_epochs", "panels": True}, "a fixed number of epochs"),
    ],
    ids=["sweep", "fixed_epochs"],
)
def test_rows_config_repeats_its_risks(
    first_table, feature_flags, tmp_path, monkeypatch, flags, phrase
):
    flags = feature_flags | {"out": tmp_path, "epochs": 99, "panels": False} | flags
    table = table1.TABLE.create_table(**flags, rows="dcmil", max_epochs=FEATURE_FLAGS["epochs"])
    assert phrase in table.caption
    assert "Caps on training: 12 epochs" in table.caption
    assert table.csv_table["digest"].iloc[-1] != first_table.loc["dcmil", "digest"]
    assert (tmp_path / "table1/rows/dcmil/sweep.csv").exists() == ("sweep" in flags)
    monkeypatch.setitem(sys.modules, "sksurv", None)  # Skips the report.
    assert_config_repeats_row(tmp_path / "table1/rows/dcmil", tmp_path / "repeated")


def test_each_cohort_adds_columns(tmp_path, monkeypatch):
    names = ("bags/blca", "bags/coad", "other/coad")
    inputs = [write_feature_cohort(tmp_path / name, seed=seed) for seed, name in enumerate(names)]
    dcmil_jax.cohort(clinical=inputs[0]["clinical"], folds=3, seed=5, out=tmp_path / "folds")
    shutil.copy(tmp_path / "folds/splits.csv", tmp_path / "bags/blca")
    flags = {"out": tmp_path / "out", "folds": 3, "rows": "ridge", "panels": False}
    table1.TABLE.create_table(**inputs[2], **flags, max_rotations=1)
    table = table1.TABLE.create_table(cohorts=tmp_path / "bags", **flags)
    assert [group.name for group in table.groups] == ["COAD", "BLCA", "COAD 2", "Overall"]
    assert "Caps on training: 1 rotation (COAD); none (BLCA, COAD 2)" in table.caption
    assert "3 predefined folds (BLCA)" in table.caption

    directory = tmp_path / "out/table1"
    wide_table = pd.read_csv(directory / "table1_wide.csv", index_col="row")
    row_directories = {"COAD": ".", "BLCA": "cohorts/blca", "COAD 2": "cohorts/coad_2"}
    means = []
    for name, path in row_directories.items():
        result = rows.RowResult.from_directory(directory / path / "rows/ridge")
        summary = headline(result.fold_predictions, result.patients)
        actual = wide_table.loc["ridge", [f"{name} c_index", f"{name} c_index_std"]]
        assert list(actual) == pytest.approx([summary.mean, summary.std])
        means.append(summary.mean)
    assert wide_table.loc["ridge", "Overall c_index"] == pytest.approx(np.mean(means))
    for suffix in ("md", "tex", "csv"):
        text = (directory / f"table1.{suffix}").read_text()
        assert [part for part in (tmp_path.name, "Table 1", "paper") if part in text] == []

    forbid_training(monkeypatch)
    assert str(table1.TABLE.create_table(**inputs[1], **flags)) == str(table)


def create_filled_table(group_names):
    """Has the longest labels and ties for the best in every column."""
    labels = {row.name: row.label for row in table2.TABLE.rows}
    cells = dict.fromkeys(labels, layout.Cell(0.5, 0.01))
    cells |= {"cox": layout.Cell(0.6879, 0.02), "dcmil": layout.Cell(0.6881, 0.03)}
    groups = [layout.ColumnGroup(name, {"c_index": cells, "auc": cells}) for name in group_names]
    return layout.CohortTable(
        name="table2", title="A", caption="", notes=[], labels=labels, groups=groups, csv_table=None
    )


def test_best_means_are_bold_and_latex_is_not_scaled():
    table = create_filled_table(["A&B"])
    assert "| DC-MIL | **0.688**±0.030 | **0.688**±0.030 |" in str(table)
    latex = table.format_latex()
    assert latex.count(r"\textbf") == latex.count(r"\textbf{0.688}") == 4
    assert r"\label{tab:dcmil-table2}" in latex
    assert r"\multicolumn{2}{c}{A\&B}" in latex
    assert "resizebox" not in latex
    assert create_filled_table("ABCDE").format_latex().count(r"\toprule") == 2
    paper_group = dataclasses.replace(table.groups[0], marks_best=False)
    assert "**" not in str(dataclasses.replace(table, groups=[paper_group]))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_fits_a_one_column_page(tmp_path):
    name_lists = ["AB", "ABCDEF", ["COAD (paper)"] * 4, ["Colon and rectum, 2020"] * 3]
    body = "\n\\clearpage\n".join(create_filled_table(names).format_latex() for names in name_lists)
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "page.tex").write_text(f"{preamble}\n{body}\n\\end{{document}}\n")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "page.tex"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert "Overfull" not in log
    assert "too large" not in log


def test_paper_protocol_is_labeled_optimistic(tmp_path):
    flags = write_feature_cohort(tmp_path) | {"out": tmp_path / "out", "folds": 3}
    create_csv_table(table1, **flags, protocol="paper", rows="ridge")
    for suffix in ("csv", "md", "tex"):
        assert "optimistic" in (tmp_path / "out" / "table1" / f"table1.{suffix}").read_text()


@pytest.mark.parametrize("changed_input", ["clinical", "features", "seed"])
def test_cached_row_is_removed_when_its_input_changes(tmp_path, changed_input):
    flags = write_feature_cohort(tmp_path) | {"out": tmp_path / "out", "folds": 3}
    create_csv_table(table1, **flags, rows="ridge")
    # Patch-GCN is not applicable to these features, so selecting it trains nothing.
    assert create_csv_table(table1, **flags, rows="patchgcn").loc["ridge", "note"] == ""
    if changed_input == "clinical":
        pd.read_csv(flags["clinical"])[:90].to_csv(flags["clinical"], index=False)
    elif changed_input == "features":
        np.save(flags["features"] / "p000.npy", np.ones((5, 6)))
    else:
        flags["seed"] = 1
    assert create_csv_table(table1, **flags, rows="patchgcn").loc["ridge", "note"] == "not run"
    assert not (tmp_path / "out" / "table1" / "rows" / "ridge").exists()


def test_cached_row_is_removed_when_a_benchmarks_split_file_changes(tmp_path):
    flags = write_feature_cohort(tmp_path) | {"out": tmp_path / "out", "splits": tmp_path / "mmp"}
    patients = pd.read_csv(flags["clinical"])
    files.write_csv(tmp_path / "mmp/OS_k=0/train.csv", patients[:64])
    files.write_csv(tmp_path / "mmp/OS_k=0/test.csv", patients[64:])
    assert create_csv_table(table1, **flags, rows="ridge").loc["ridge", "note"] == ""
    files.write_csv(tmp_path / "mmp/OS_k=0/test.csv", patients[70:])
    assert create_csv_table(table1, **flags, rows="patchgcn").loc["ridge", "note"] == "not run"


def test_rows_share_the_tile_store_and_the_encoders(slide_flags, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sksurv", None)  # Skips the report.
    flags = slide_flags | {"out": tmp_path, "magnifications": 1}
    first_table = create_csv_table(table3, **flags, rows="s1,s4")
    assert "--tile_px that 128 divides" in first_table.loc["s4", "note"]
    assert open_store(tmp_path)[0].spec.magnifications == 3
    signatures = {path: files.get_file_signature(path) for path in (tmp_path / "tiles").iterdir()}
    digests = create_csv_table(table4, **flags, rows="s_2e-2", reports=True)["digest"]
    assert digests["dcmil"] == first_table.loc["s1", "digest"] != digests["s_2e-2"]
    assert len(list(tmp_path.glob("work/branch*"))) == SLIDE_FLAGS["folds"]
    assert signatures == {path: files.get_file_signature(path) for path in signatures}
    config = json.loads((tmp_path / "table4/reports/s_2e-2/config.json").read_bytes())
    assert config["settings"]["sparsity_weight"] == 2e-2
    assert_config_repeats_row(tmp_path / "table4/rows/s_2e-2", tmp_path / "repeated")


def test_second_cohort_of_slides_shares_the_store(slide_flags, tmp_path):
    """`s4` is not applicable to these tiles, so the slides are tiled and nothing is trained."""
    flags = slide_flags | {"out": tmp_path / "out", "rows": "s4"}
    create_csv_table(table3, **flags)
    (tmp_path / "slides").mkdir()
    for path in flags["slides"].iterdir():
        shutil.copy(path, tmp_path / "slides" / path.name.replace("DEMO", "NEW"))
    (tmp_path / "new.csv").write_text(flags["clinical"].read_text().replace("DEMO", "NEW"))
    flags |= {"slides": tmp_path / "slides", "clinical": tmp_path / "new.csv"}
    assert create_csv_table(table3, **flags)["cohort"].nunique() == 2
    assert {slide.slide_id.split("-")[0] for slide in open_store(flags["out"])} == {"DEMO", "NEW"}


def test_existing_store_limits_the_magnifications(slide_flags, tmp_path):
    dcmil_jax.tile(slides=slide_flags["slides"], tile_px=64, magnifications=2, out=tmp_path)
    flags = slide_flags | {"slides": None, "tiles": tmp_path, "out": tmp_path / "out"}
    assert "--tiles has 2" in create_csv_table(table3, **flags, rows="s3").loc["s3", "note"]
    with pytest.raises(InputError, match="--magnifications=2"):
        create_csv_table(table3, **flags, magnifications=3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"rows": "nb9"}, "no row nb9"),
        ({"model": "ridge"}, "--rows"),
        ({"paper_cohort": "X"}, "COAD"),
        ({"fold": 0}, "does not take --fold"),
        ({"cohorts": "."}, "its own --clinical"),
        ({"sweep": "epochs=1|2", "protocol": "fixed_epochs"}, "--sweep chooses on validation"),
        ({"tile_px": 48}, "--tile_px that 64 divides"),
    ],
)
def test_invalid_flags_raise_before_tiling(slide_flags, tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        create_csv_table(table3, **slide_flags | flags, out=tmp_path)
    assert not (tmp_path / "tiles").exists()


def test_markup_in_cells_is_escaped():
    text_table = pd.DataFrame({"Row": [r"a|b_c 5% \input{x} <i>"]})
    table = formats.Table(title="Title", csv_table=None, text_table=text_table, notes=[])
    assert r"a\|b_c 5% \\input{x} \<i\>" in str(table)
    assert r"a\textbar{}b\_c 5\% \textbackslash{}input\{x\}" in table.format_latex()


def test_four_independent_cohorts_halve_the_interval():
    summary = Summary.from_variance(0.6, 0.04**2, CONCORDANCE_RANGE)
    mean = recipe.average_cohorts([summary] * 4, CONCORDANCE_RANGE)
    assert mean.high - mean.low == pytest.approx((summary.high - summary.low) / 2)


def test_recipe_merges_directories_and_treats_seeds_as_repeats(
    feature_flags, tmp_path, monkeypatch
):
    flags = FEATURE_FLAGS | {"cohorts": feature_flags["clinical"].parent, "fold_kinds": "random"}
    recipe.run_recipe(**flags, rows="dcmil,full_contrast", contrast_weight=1, out=tmp_path / "a")
    recipe.run_recipe(**flags, rows="ridge", split_seeds="0,1", out=tmp_path / "b")
    forbid_training(monkeypatch)
    recipe.run_recipe(**flags, rows="ridge", split_seeds="0,1", out=tmp_path / "b")
    table = recipe.run_recipe(summarise=True, out=tmp_path).csv_table
    means = table.query("cohort == '(mean)'").set_index("row")
    assert list(means.loc["ridge", ["runs", "paired_runs"]]) == [2, 1]
    assert means.loc["full_contrast", "note"] == "the same risks as DC-MIL in 1 of 1 runs"
    summaries = [
        headline(result.fold_predictions, result.patients)
        for result in recipe.find_runs(tmp_path / "b").values()
    ]
    assert means.loc["ridge", "c_index"] == pytest.approx(np.mean([s.mean for s in summaries]))
    interval_width = means.loc["ridge", "c_index_high"] - means.loc["ridge", "c_index_low"]
    assert interval_width > 0.8 * np.mean([s.high - s.low for s in summaries])


def test_recipe_groups_folds_by_hospital_and_rejects_mixed_settings(tmp_path):
    clinical_path = write_feature_cohort(tmp_path / "cohort")["clinical"]
    patients = pd.read_csv(clinical_path).assign(hospital=np.arange(96) % 12)
    patients.to_csv(clinical_path, index=False)
    flags = {"cohorts": clinical_path.parent, "rows": "ridge", "folds": 3, "out": tmp_path / "out"}
    recipe.run_recipe(**flags, site_column="hospital", fold_kinds="hospital")
    (result,) = recipe.find_runs(tmp_path / "out").values()
    test_rows = result.fold_predictions.query("role == 'test'").merge(patients)
    assert (test_rows.groupby("hospital")["fold"].nunique() == 1).all()
    with pytest.raises(InputError, match="differ in --epochs"):
        recipe.run_recipe(**flags, fold_kinds="random", max_epochs=1)


def test_default_cohort_name_lists_no_patient_of_a_filter(feature_flags):
    where = "type=COAD,patient_id!=p001,patient_id=p002|p003"
    flags = {name: feature_flags[name] for name in ("clinical", "features")}
    assert create_default_name(create_settings("run", flags | {"where": where})) == "COAD"
