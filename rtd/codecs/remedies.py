"""Errors that an option would mend. Each front end words the option as its own caller would write it."""

import shlex
from collections.abc import Callable, Mapping
from types import EllipsisType
from urllib.parse import quote

from rtd.errors import InvalidInputError

OptionValue = str | int | EllipsisType
"""`True` turns a switch on, and `...` stands for a value that the caller must choose."""
Wording = Callable[[Mapping[str, OptionValue]], str]
"""Spells options as Python's arguments, as a command's flags, or as the parameters of a URL."""


class Remedy:
    """Some options, and what they would do: `Remedy("leaves it out", skip_footer=1)`."""

    def __init__(self, effect: str, **options: OptionValue) -> None:
        self.effect = effect
        self.options = options


class OptionError(InvalidInputError):
    """Input that cannot be read as it stands. As text, the error words its remedies for a Python program."""

    def __init__(self, problem: str, *remedies: Remedy) -> None:
        self.problem = problem
        self.remedies = remedies
        super().__init__(self.worded(as_arguments))

    def worded(self, wording: Wording) -> str:
        return "; ".join([self.problem, *(f"{wording(remedy.options)} {remedy.effect}" for remedy in self.remedies)])


def placed(error: InvalidInputError, place: str) -> InvalidInputError:
    """The same error, with a file's name or a line's number in front."""
    if isinstance(error, OptionError):
        return OptionError(f"{place}: {error.problem}", *error.remedies)
    return type(error)(f"{place}: {error}")


def as_arguments(options: Mapping[str, OptionValue]) -> str:
    return " with ".join(f"{name}={'...' if value is ... else repr(value)}" for name, value in options.items())


def as_flags(options: Mapping[str, OptionValue]) -> str:
    words = []
    for name, value in options.items():
        words.append(f"--{name.replace('_', '-')}")
        if value is not True and value is not ...:
            words.append(shlex.quote(str(value)))
    return " ".join(words)


def as_parameters(options: Mapping[str, OptionValue]) -> str:
    pairs = []
    for name, value in options.items():
        text = "true" if value is True else quote(str(value), safe="/,")
        pairs.append(f"{name.replace('_', '-')}={'...' if value is ... else text}")
    return "?" + "&".join(pairs)
