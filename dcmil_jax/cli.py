"""The `dcmil` command: parses absl flags, configures the process, and calls the library."""

import logging
import os
import signal
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import flags

import dcmil_jax
from dcmil_jax.commands.settings import COMMANDS, CONFIG_CLASSES, OPTIONS
from dcmil_jax.errors import InputError, SlideError, TerminationRequested
from dcmil_jax.options import Option, get_options
from dcmil_jax.runtime.allocator import retain_freed_memory

_MAIN_FLAGS = (
    *("clinical", "slides", "tiles", "features", "model_dir", "encoder", "survival", "runs", "out"),
    *("model", "tile_features", "folds", "splits", "horizon_years", "covariates", "seed"),
)
_HELP_WIDTH = 90
_ENCODER_COMMANDS = ("demo", "run", "encode", "predict", "explain")


def define_flags(flag_values: flags.FlagValues) -> None:
    """Declares every setting. `Option.parse_value` validates, as it does for Python callers."""
    for option in OPTIONS.values():
        define: Any = flags.DEFINE_boolean if option.value_type is bool else flags.DEFINE_string
        define(option.name, None, option.help, flag_values=flag_values)


def get_explicit_flags(flag_values: flags.FlagValues) -> dict[str, Any]:
    """Returns the settings on the command line or in its flag files."""
    return {name: flag_values[name].value for name in OPTIONS if flag_values[name].present}


def format_overview() -> str:
    lines = [f"  {name:18}{command.summary}" for name, command in COMMANDS.items()]
    header = "Usage: dcmil COMMAND [--flag=value ...] [--flagfile=FILE]\n"
    return "\n".join([header, *lines, "\n`dcmil COMMAND --help` lists a command's flags."])


def format_command_help(name: str) -> str:
    """Lists the main flags, and then the others under the heading of their config class."""
    command = COMMANDS[name]
    options = {option.name: option for option in command.get_options()}
    main_flags = [flag for flag in _MAIN_FLAGS if flag not in command.secondary_flags]
    sections = {"Main flags.": main_flags}
    for config_class in CONFIG_CLASSES.values():
        sections[config_class.__doc__] = [option.name for option in get_options(config_class)]
    paragraphs = [f"dcmil {name}: {command.summary}"]
    for heading, flag_names in sections.items():
        if lines := [_format_option(options.pop(flag)) for flag in flag_names if flag in options]:
            paragraphs.append("\n".join([heading, *lines]))
    return "\n\n".join(paragraphs)


def _format_option(option: Option) -> str:
    if option.value_type is bool:
        usage = f"--[no]{option.name} ({'on' if option.default else 'off'})"
    else:
        default = ",".join(map(str, option.default)) if option.is_list else option.default
        usage = f"--{option.name}={'' if default is None else default}"
    choices = f" One of {', '.join(option.choices)}." if option.choices else ""
    description = textwrap.fill(option.help + choices, _HELP_WIDTH)
    return f"  {usage}\n{textwrap.indent(description, ' ' * 6)}"


def configure_logging() -> None:
    logger = logging.getLogger("dcmil_jax")
    logger.handlers = [logging.StreamHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False


def configure_environment(is_distributed: bool) -> None:
    """Sets defaults for variables that JAX and TensorFlow read when they are imported."""
    defaults = {
        "TF_CPP_MIN_LOG_LEVEL": "3",
        "TF_ENABLE_ONEDNN_OPTS": "1",  # Without it, tf.data decodes 30% slower.
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "OPENCV_FOR_THREADS_NUM": "1",  # Tiling and decoding have their own thread pools.
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    # Only process 0 writes to the compilation cache, so all processes must use one directory.
    # That need not hold for the home directory.
    if not is_distributed:
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        defaults["JAX_COMPILATION_CACHE_DIR"] = str(cache_home / "dcmil-jax")
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def _call_command(name: str, explicit_flags: dict[str, Any]) -> Any:
    """Calls the library with a SIGTERM handler, so that training saves before it stops."""
    from dcmil_jax.runtime.distributed import request_termination

    previous_handler = signal.signal(signal.SIGTERM, request_termination)
    try:
        return getattr(dcmil_jax, name)(**explicit_flags)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _print_output(value: object) -> None:
    """Prints `value`. It is no error if the reader closes the pipe early, as `head` does."""
    try:
        print(value, flush=True)
    except BrokenPipeError:
        # Python flushes the stream again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(argv: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if not arguments or {"--help", "-h"} & set(arguments):
        name = next((argument for argument in arguments if argument in COMMANDS), None)
        _print_output(format_command_help(name) if name else format_overview())
        return
    if "--version" in arguments:
        _print_output(dcmil_jax.__version__)
        return
    flag_values = flags.FlagValues()
    flag_values.set_gnu_getopt()
    define_flags(flag_values)
    configure_logging()
    try:
        _, *positionals = flag_values(["dcmil", *arguments])
        if not positionals or positionals[0] not in COMMANDS:
            raise InputError(f"Expected a command as the first argument.\n\n{format_overview()}")
        name, *run_directories = positionals
        explicit_flags = get_explicit_flags(flag_values)
        if run_directories:
            if name != "compare":
                raise InputError(f"Unexpected {positionals[1]!r}. Flags are written --name=value.")
            explicit_flags["runs"] = run_directories
        configure_environment(any(map(explicit_flags.get, ("distributed", "coordinator"))))
        if name in _ENCODER_COMMANDS and "features" not in explicit_flags:
            retain_freed_memory()
        _print_output(_call_command(name, explicit_flags))
    except (InputError, SlideError, flags.Error, OSError) as error:
        sys.exit(f"dcmil: {error}")
    except KeyboardInterrupt:
        print("dcmil: interrupted. The same command resumes.", file=sys.stderr)
        sys.exit(130)
    except TerminationRequested:
        print("dcmil: terminated. The same command resumes.", file=sys.stderr)
        sys.exit(143)
