"""What every command does first: connect the processes, report the device, reserve the outputs."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dcmil_jax.commands import output_directory
from dcmil_jax.commands.inactive_flags import warn_of_inactive_flags
from dcmil_jax.commands.provenance import create_config, describe_hardware, uses_device
from dcmil_jax.commands.settings import Settings
from dcmil_jax.errors import InputError
from dcmil_jax.runtime import distributed, files

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def open_session(settings: Settings, output_names: Sequence[str]) -> Iterator[None]:
    """Holds `--out` against other commands, and reserves the `output_names` within it.

    With `--dry_run`, it only validates those names, and connects to no other process. With
    `--fold`, it shares `--out` with the jobs of other folds.
    """
    warn_of_inactive_flags(settings)
    if not settings.paths.dry_run:
        distributed.initialize_distributed(settings.runtime)
    if uses_device(settings):
        _report_hardware(settings)
    directory = settings.paths.out
    if directory.exists() and not directory.is_dir():
        raise InputError(f"--out: {directory} is a file. Name a directory.")
    arguments = settings.command, directory, output_names, settings.get_flags()
    if settings.paths.dry_run:
        output_directory.validate_output_paths(*arguments)
        yield
        return
    directory.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        error_message = None
        if distributed.is_primary_process():
            try:
                stack.enter_context(
                    output_directory.reserve_output_paths(*arguments)
                    if (fold := settings.experiment.fold) is None
                    else output_directory.reserve_fold(fold, *arguments)
                )
            except (InputError, OSError) as error:
                error_message = str(error)
        if error_message := distributed.all_gather_json(error_message)[0]:
            raise InputError(error_message)
        yield
        distributed.wait_for_processes()


def write_config(
    settings: Settings, flags: Mapping[str, Any] | None = None, is_public: bool = False
) -> None:
    """Writes `create_config` in `--out`, under another name if a study's config.json is there."""
    command, directory = settings.command, settings.paths.out
    path = output_directory.reserve_secondary_path(command, directory, "config.json")
    files.write_json(path, create_config(settings, flags, is_public=is_public))


def _report_hardware(settings: Settings) -> None:
    """Logs the hardware. An unintended CPU fallback stops a study on slides or tiles."""
    from dcmil_jax.runtime.hardware import diagnose_cpu_fallback

    if diagnosis := next(filter(None, distributed.all_gather_json(diagnose_cpu_fallback())), None):
        if settings.command == "run" and not settings.paths.features:
            raise InputError(diagnosis)
        logger.warning("%s", diagnosis)
    description = describe_hardware(settings)
    if distributed.is_primary_process():
        logger.info(
            "Device: %(device_count)d x %(device)s. Precision: %(precision)s. Feed: %(feed)s.",
            description,
        )
