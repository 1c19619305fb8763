"""Errors that the user can act on. The command line prints them without a traceback."""

import importlib
from types import ModuleType


class InputError(ValueError):
    """A file, a phrase or a setting cannot be used. The message names it and the cause."""


class TrainingDiverged(FloatingPointError):
    """The loss or the weights stopped being finite."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs the package {error.name!r}. In the dbnet_mm folder, run: "
            f'pip install ".[{extra}]"'
        ) from error


def import_modules(names: list[str] | str) -> None:
    for name in [names] if isinstance(names, str) else names:
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise InputError(f"Cannot import {name}: {error}. Is it on PYTHONPATH?") from error
