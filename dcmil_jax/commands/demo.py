"""`dcmil demo`: the whole study on generated slides."""

import contextlib
import dataclasses
import logging
import tempfile
from pathlib import Path

from dcmil_jax.commands.output_directory import STORE_OUTPUTS
from dcmil_jax.commands.run import STUDY_OUTPUTS, run_study
from dcmil_jax.commands.session import open_session
from dcmil_jax.commands.settings import Settings
from dcmil_jax.commands.study_outputs import FoldJobResult, StudyResult
from dcmil_jax.commands.study_plan import StudyPlan, define_study_command
from dcmil_jax.runtime import distributed
from dcmil_jax.slides.synthetic import write_demo_cohort

logger = logging.getLogger(__name__)

PATIENT_COUNT = 120


@define_study_command
def demo(settings: Settings) -> StudyResult | StudyPlan:
    """Generates slides whose tumor fraction sets the hazard, and runs a small model on them.

    With `dry_run`, it generates them in a temporary directory, and returns a `StudyPlan`.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(open_session(settings, (*STUDY_OUTPUTS, *STORE_OUTPUTS, "demo_cohort")))
        seed = settings.split.seed
        directory = settings.paths.out / "demo_cohort" / f"seed{seed}"
        if distributed.is_primary_process() and not directory.exists():
            if settings.paths.dry_run:
                directory = Path(stack.enter_context(tempfile.TemporaryDirectory()), directory.name)
            logger.info("Generating the slides of %d patients.", PATIENT_COUNT)
            partial_directory = directory.with_name(f".{directory.name}")
            write_demo_cohort(partial_directory, patient_count=PATIENT_COUNT, seed=seed)
            partial_directory.rename(directory)
        distributed.wait_for_processes()
        paths = dataclasses.replace(
            settings.paths, clinical=directory / "clinical.csv", slides=directory / "slides"
        )
        result = run_study(dataclasses.replace(settings, paths=paths))
        assert not isinstance(result, FoldJobResult)  # The demo has no --fold.
        return result
