import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import dcmil_jax
from dcmil_jax.bags.feature_files import open_feature_file
from dcmil_jax.tiles.store import open_store
from experiments.benchmark import run_benchmark
from experiments.benchmarks import host_jobs, jax_jobs, results, timing
from experiments.benchmarks.inputs import SLIDE_FORMATS, BenchmarkInputs
from experiments.benchmarks.results import ANY_MACHINE, GPU_MACHINE, TWO_CORE_MACHINE, Row, Target
from experiments.benchmarks.stages import STAGES
from experiments.benchmarks.timing import REPOSITORY_ROOT, Job, JobRunner
from experiments.benchmarks.workloads import SIZES

TINY_SIZES = SIZES["tiny"]


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    """Inputs whose runner starts no process."""
    runner = JobRunner(tmp_path)
    monkeypatch.setattr(runner, "run_job", lambda job: {})
    return BenchmarkInputs(sizes=TINY_SIZES, directory=tmp_path, runner=runner)


@pytest.fixture
def mock_clock(monkeypatch):
    current_time = [0.0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: current_time[0])
    return current_time


def test_marginal_rate_excludes_compilation_and_startup(mock_clock):
    def process_tiles(tile_count):
        compile_seconds = 0 if mock_clock[0] else 60
        mock_clock[0] += compile_seconds + 2 + tile_count / 100
        return tile_count

    assert timing.measure_marginal_rate(process_tiles, 10, 1000, 1)["rate"] == pytest.approx(100)
    measurements = timing.measure_marginal_rate(process_tiles, 10, 20, 1)
    assert measurements["rate"] == pytest.approx(20 / 2.2)
    assert measurements["note"] == "includes startup"


def test_repeated_rate_includes_queued_work_and_excludes_the_warmup(mock_clock):
    queued_seconds = [60.0]

    def wait_for_queue(_):
        mock_clock[0] += sum(queued_seconds)
        queued_seconds.clear()

    rate = timing.measure_repeated_rate(lambda: queued_seconds.append(0.01), 5, 1, wait_for_queue)
    assert rate == pytest.approx(500)


def create_records(baseline_measurements, targets, machine=GPU_MACHINE):
    measurements_by_job = {Job("jax"): {"rate": 30.0}, Job("pytorch"): baseline_measurements}
    row = Row(
        stage="stage",
        input_description="",
        entry_point="",
        unit="",
        job=Job("jax"),
        baseline_jobs={"published": Job("pytorch")},
        targets_by_machine=targets,
    )
    return list(results.measure_row(row, measurements_by_job.get, machine))


@pytest.mark.parametrize(
    ("baseline_measurements", "expected_status"),
    [
        ({"rate": 3.0}, "met"),
        ({"rate": 3.1}, "missed"),
        ({"skipped": "torch is not installed"}, "not measured"),
        ({"failed": "out of memory"}, "failed"),
    ],
)
def test_target_is_evaluated_only_on_a_measured_ratio(baseline_measurements, expected_status):
    (record,) = create_records(baseline_measurements, {ANY_MACHINE: Target(10, "published")})
    assert (record["ours"], record["result"]) == (30, expected_status)


def test_gpu_target_is_not_evaluated_on_a_cpu():
    targets = {GPU_MACHINE: Target(10, "published")}
    cpu_record, gpu_record = create_records({"rate": 1.0}, targets, TWO_CORE_MACHINE)
    assert (cpu_record["x_published"], cpu_record["result"]) == (30, "reported")
    assert gpu_record["result"] == "not measured" and "needs a GPU" in gpu_record["note"]


def test_runner_returns_the_reason_for_a_skipped_or_failed_job(tmp_path):
    runner = JobRunner(tmp_path)
    measurements = runner.run_job(Job("module:function", required_modules=("missing_library",)))
    assert measurements == {"skipped": "missing_library is not installed"}
    assert "missing_function" in runner.run_job(Job("timing:missing_function"))["failed"]


def test_filling_the_inductor_cache_discards_the_autotuner_results(tmp_path):
    (directory := tmp_path / "inductor" / "ab").mkdir(parents=True)
    (directory / "kernel.best_config").touch()
    (directory / "kernel.py").touch()
    JobRunner(tmp_path).fill_inductor_cache([], process_count=2)
    assert [path.name for path in directory.iterdir()] == ["kernel.py"]


def test_main_process_imports_no_device_or_optional_library():
    code = "import sys, experiments.benchmark; print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=REPOSITORY_ROOT, text=True)
    assert not {"jax", "torch", "tensorflow", "openslide", "sksurv"} & set(output.split())


def test_rows_have_unique_names_and_declare_their_need_for_openslide(inputs):
    rows = [row for create_rows in STAGES.values() for row in create_rows(inputs)]
    assert len({row.stage for row in rows}) == len(rows)
    for row in rows:
        reads_slides = row.entry_point in ("dcmil_jax.tile", "dcmil_jax.predict")
        assert ("openslide" in row.job.required_modules) == reads_slides
        module_name, function_name = row.job.function_name.split(":")
        assert hasattr({"jax_jobs": jax_jobs, "host_jobs": host_jobs}[module_name], function_name)


@pytest.mark.parametrize("format_name", SLIDE_FORMATS)
def test_deepzoom_baseline_extracts_the_same_tiles(inputs, tmp_path, format_name):
    path, spec = inputs.prepare_slide((4, 3), format_name), TINY_SIZES.tile_spec
    dcmil_jax.tile(slides=path, out=tmp_path / "store", tile_px=spec.tile_px)
    (slide,) = open_store(tmp_path / "store")
    assert host_jobs.tile_with_deepzoom(path, tmp_path / "deepzoom", spec) == len(slide) == 12
    last_indices = np.lexsort(slide.coordinates.T)[-1:]
    # With odd sides, DeepZoom resamples the coarser magnifications between pixels and blurs them.
    for index in [2] if "odd" in format_name else range(3):
        baseline_path = tmp_path / "deepzoom" / spec.names[index] / path.stem / "12.jpg"
        expected = np.asarray(Image.open(baseline_path))
        actual = np.asarray(Image.open(io.BytesIO(slide.read_jpegs(index, last_indices)[0])))
        assert np.corrcoef(actual[..., 1].ravel(), expected[..., 1].ravel())[0, 1] > 0.9


def test_timm_baseline_computes_the_same_features(inputs, tmp_path):
    pytest.importorskip("timm")
    from experiments.benchmarks import timm_jobs

    (row,) = STAGES["vit"](inputs)
    _, vit_directory, store, _ = row.job.arguments
    result = dcmil_jax.encode(tile_features=vit_directory, tiles=store, out=tmp_path / "out")
    actual = open_feature_file(result.files[None]["slide0"]).read()
    paths = [row.baseline_jobs["other"].arguments[-1] / f"{index}.jpg" for index in range(4)]
    expected = timm_jobs.create_tile_encoder(vit_directory, "cpu", worker_count=0)(paths)
    # Pillow rounds the resized pixels to integers.
    assert np.abs(actual - expected).max() < 0.1 * np.ptp(expected, axis=0).max()


def test_training_jobs_time_one_epoch(inputs):
    branch_measurements = jax_jobs.measure_branch_training(
        TINY_SIZES, inputs.prepare_store(2, 4), 0, True, 2
    )
    survival_measurements = jax_jobs.measure_survival_training((16, 16), 8, 2)
    for measurements, item_count in ((branch_measurements, 8), (survival_measurements, 16)):
        assert measurements["feed"] == "on the device"
        assert measurements["rate"] * measurements["seconds"] == pytest.approx(item_count)
        assert measurements["compile_s"] > 0


def test_script_tiles_the_users_slides_and_writes_both_files(inputs, tmp_path):
    slide_path = inputs.prepare_slide((5, 4)).rename(tmp_path / "a|b.svs")
    flags = ["--stages=tiling", "--sizes=tiny", f"--slides={slide_path.name}", "--out=out"]
    command = [sys.executable, REPOSITORY_ROOT / "experiments/benchmark.py", *flags]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    (row,) = pd.read_csv(tmp_path / "out/benchmark.csv").itertuples()
    assert row.x_published == pytest.approx(row.ours / row.published)
    assert 0.02 < row.host_gb < 2 and "jax" in row.versions
    assert output.strip() == (tmp_path / "out/benchmark.md").read_text().strip()
    assert r"of a\|b.svs" in output


def test_unknown_stage_raises_before_any_output_is_written(tmp_path):
    with pytest.raises(dcmil_jax.InputError, match="--stages takes some of train,"):
        run_benchmark(["trian"], tmp_path / "out")
    assert not (tmp_path / "out").exists()
