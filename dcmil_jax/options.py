"""Reads the `Annotated[type, help, constraint]` fields of a config class, and parses values."""

import dataclasses
import math
import numbers
import os
import types
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from dcmil_jax.errors import InputError


@dataclasses.dataclass(frozen=True)
class NumericRange:
    description: str
    contains: Callable[[float], bool]


@dataclasses.dataclass(frozen=True)
class AcceptsObject:
    """Marks a setting for which a Python caller may pass an object in place of a name or path."""

    type_name: str


def create_range(minimum: float, maximum: float = math.inf) -> NumericRange:
    description = f"at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
    return NumericRange(description, lambda value: minimum <= value <= maximum)


POSITIVE = NumericRange("above 0", lambda value: value > 0)
NON_NEGATIVE = create_range(0)
FRACTION = create_range(0, 1)
_TYPE_DESCRIPTIONS = {int: "an integer", float: "a number", bool: "true or false", Path: "a path"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Option:
    """One setting. `value_type` is the type of its value or, if `is_list`, of each element."""

    name: str
    help: str
    default: Any
    value_type: type
    is_list: bool
    choices: tuple[str, ...]
    constraint: NumericRange | AcceptsObject | None

    def parse_value(self, value: Any) -> Any:
        """Returns the validated value of a flag's text or of a keyword argument."""
        if isinstance(self.constraint, AcceptsObject) and not isinstance(value, str | os.PathLike):
            return value
        if not self.is_list:
            return self._parse_element(value)
        if isinstance(value, str):
            value = [part.strip() for part in value.split(",") if part.strip()]
        elements = value if isinstance(value, list | tuple) else [value]
        if not elements and self.default:
            raise InputError(f"--{self.name} needs at least one value.")
        return tuple(map(self._parse_element, elements))

    def format_annotation(self) -> str:
        """Returns the type of the keyword argument, as source text."""
        text = "str | os.PathLike" if self.value_type is Path else self.value_type.__name__
        if self.choices:
            text = f"Literal[{', '.join(map(repr, self.choices))}]"
        if self.is_list:
            text = f"{text} | Sequence[{text}]"
        if isinstance(self.constraint, AcceptsObject):
            text += f" | {self.constraint.type_name}"
        return f"{text} | None" if self.default is None else text

    def _parse_element(self, value: Any) -> Any:
        try:
            parsed = self._convert_value(value)
        except (TypeError, ValueError):
            raise self._create_error(_TYPE_DESCRIPTIONS[self.value_type], value) from None
        if self.choices and parsed not in self.choices:
            raise self._create_error(f"one of {', '.join(self.choices)}", value)
        if isinstance(self.constraint, NumericRange) and not (
            math.isfinite(parsed) and self.constraint.contains(parsed)
        ):
            raise self._create_error(self.constraint.description, value)
        return parsed

    def _convert_value(self, value: Any) -> Any:
        if self.value_type is Path:
            if not os.fspath(value):
                raise ValueError(value)
            return Path(value).expanduser()
        if self.value_type is bool and value not in (True, False):
            raise TypeError(value)
        if self.value_type is int and not isinstance(value, str | numbers.Integral):
            raise TypeError(value)
        return self.value_type(value)

    def _create_error(self, expected: str, value: Any) -> InputError:
        return InputError(f"--{self.name} must be {expected}, not {value!r}.")


def get_options(config_class: type) -> list[Option]:
    """Returns the settings that a dataclass of `dcmil_jax.config` declares."""
    options = []
    for field in dataclasses.fields(config_class):
        value_type, help_text, *constraints = typing.get_args(field.type)
        if typing.get_origin(value_type) in (typing.Union, types.UnionType):
            value_type = typing.get_args(value_type)[0]
        is_list = typing.get_origin(value_type) is tuple
        if is_list:
            value_type = typing.get_args(value_type)[0]
        choices = typing.get_args(value_type) if typing.get_origin(value_type) is Literal else ()
        options.append(
            Option(
                name=field.name,
                help=help_text,
                default=field.default,
                value_type=str if choices else value_type,
                is_list=is_list,
                choices=choices,
                constraint=constraints[0] if constraints else None,
            )
        )
    return options
