"""How flags are read: a list's flag adds up, and no other flag may be given two values."""

import argparse
from collections.abc import Callable
from typing import Any, NoReturn

from snugtune.spec.errors import InputError


class Parser(argparse.ArgumentParser):
    """Its errors are InputErrors, and its flags take one value unless they say otherwise."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register("action", None, Once)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def _set_once(namespace: argparse.Namespace, name: str, value: Any, spelt: str) -> None:
    before, spelt_before = vars(namespace).setdefault("_given", {}).setdefault(name, (value, spelt))
    if before != value:
        raise InputError(f"Both {spelt_before} and {spelt} were given. Keep one.")
    setattr(namespace, name, value)


class Once(argparse.Action):
    """A flag with one value."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        _set_once(namespace, self.dest, values, f"{option_string} {values}")


class Switch(argparse.BooleanOptionalAction):
    """--name or --no-name."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        _set_once(namespace, self.dest, not option_string.startswith("--no-"), option_string)


class Several(argparse.Action):
    """A list, given with spaces or by repeating its flag."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, [*(getattr(namespace, self.dest, None) or ()), *values])
        vars(namespace).setdefault("_later", []).extend((self.dest, value) for value in values[1:])


def take_back(arguments: argparse.Namespace, positional: str, fits: Callable[[str], bool]) -> None:
    """A list takes every word after its flag. The last that `fits` is the positional argument, if that is missing."""
    later = [(name, word) for name, word in getattr(arguments, "_later", ()) if fits(word)]
    if getattr(arguments, positional, "") is None and later:
        name, word = later[-1]
        getattr(arguments, name).remove(word)
        setattr(arguments, positional, word)
