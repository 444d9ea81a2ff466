"""The command line of a script that takes the flags of `dcmil run` and its own options."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from absl import flags

from dcmil_jax import cli
from dcmil_jax.commands.settings import format_flags
from dcmil_jax.errors import InputError
from dcmil_jax.options import get_options

_UNSUPPORTED_FLAGS = {
    "start_from": "It applies to one model, and excludes patients. Use `dcmil run` and `compare`.",
    "fold": "A table needs all folds. To divide the work, run one --rows or cohort at a time.",
    "config": "It describes one row, which `dcmil run --config` repeats. Use --flagfile.",
    "dry_run": "`dcmil run --dry_run` estimates the cost of one row.",
}
_RUN_FLAGS_HELP = (
    "It also takes the flags of `dcmil run --help`, except for "
    f"{format_flags(['model', *_UNSUPPORTED_FLAGS])}."
)


def parse_options[Options](
    arguments: Mapping[str, Any], options_class: type[Options]
) -> tuple[Options, dict[str, Any]]:
    """Returns the validated fields of `options_class`, and the remaining `arguments`."""
    for name, hint in _UNSUPPORTED_FLAGS.items():
        if arguments.get(name) is not None:
            raise InputError(f"This script does not take --{name}. {hint}")
    run_flags, values = dict(arguments), {}
    for option in get_options(options_class):
        if (value := run_flags.pop(option.name, None)) is not None:
            values[option.name] = option.parse_value(value)
    return options_class(**values), run_flags


def run_script(function: Callable[..., Any], options_class: type, description: str) -> None:
    """Prints `function(**flags)`. Call it before importing JAX, which reads the environment."""
    options = get_options(options_class)
    if {"--help", "-h"} & set(sys.argv):
        lines = [f"  --{option.name}: {option.help}" for option in options]
        print(description, *lines, _RUN_FLAGS_HELP, sep="\n")
        return
    flag_values = flags.FlagValues()
    flag_values.set_gnu_getopt()
    cli.define_flags(flag_values)
    for option in options:
        define: Any = flags.DEFINE_boolean if option.value_type is bool else flags.DEFINE_string
        define(option.name, None, option.help, flag_values=flag_values)
    cli.configure_logging()
    try:
        if positionals := flag_values(sys.argv)[1:]:
            raise InputError(f"Unexpected {positionals[0]!r}. Flags are written --name=value.")
        run_flags = cli.get_explicit_flags(flag_values)
        cli.configure_environment(any(map(run_flags.get, ("distributed", "coordinator"))))
        values = {option.name: flag_values[option.name].value for option in options}
        print(function(**run_flags, **values) or "")
    except (InputError, flags.Error, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes.", file=sys.stderr)
        sys.exit(130)
