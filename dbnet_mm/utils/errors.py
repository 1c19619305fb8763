"""Errors that the user can act on. The command line prints them without a traceback."""

import importlib
import importlib.util


class InputError(ValueError):
    """A file, a phrase or a setting cannot be used. The message names it and the cause."""


class TrainingDiverged(FloatingPointError):
    """The loss or the weights stopped being finite."""


def require_extra(package: str, extra: str) -> None:
    """Say how to install an optional dependency if it is missing."""
    if importlib.util.find_spec(package) is None:
        raise InputError(
            f'This needs {package}. In the dbnet_mm folder, run: pip install ".[{extra}]"'
        )


def import_modules(names: list[str] | str) -> None:
    for name in [names] if isinstance(names, str) else names:
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise InputError(f"Cannot import {name}: {error}. Is it on PYTHONPATH?") from error
