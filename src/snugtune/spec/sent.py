"""A user's class on its way to the processes of a run, each of which imports it by name."""

import sys
from pkgutil import resolve_name
from typing import Any

from snugtune.spec.entries import code_name
from snugtune.spec.errors import InputError, first_line


class Sent:
    """Stands in for an objective's class in a Job. It is plain data, so it can be pickled."""

    def __init__(self, original: Any) -> None:
        self.__name__ = code_name(original)
        self._name, self._path = f"{original.__module__}:{getattr(original, '__qualname__', '')}", list(sys.path)
        if not isinstance(original, type):
            raise self._refusal("it is not a class")
        if original.__module__ == "__main__" or "<locals>" in self._name:
            raise self._refusal("it is defined in a script, a notebook or a function")

    def _refusal(self, cause: str) -> InputError:
        return InputError(
            f"The objective {self.__name__} cannot be sent to other processes: {cause}.\nPut the class at the top "
            f'level of a file of its own, and import it or give objective="file.py:{self.__name__}". Or give gpus=1.'
        )

    def __call__(self) -> Any:
        """The class itself."""
        sys.path += [folder for folder in self._path if folder not in sys.path]
        try:
            return resolve_name(self._name)
        except (ImportError, AttributeError, ValueError) as error:
            raise self._refusal(first_line(error)) from error
