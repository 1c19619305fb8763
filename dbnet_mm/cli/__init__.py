"""The ``dbnet-mm`` command. Nothing heavy is imported until a subcommand runs."""

import argparse
import atexit
import gc
import io
import logging
import os
import sys
from collections.abc import Sequence

from dbnet_mm import __version__
from dbnet_mm.cli import experiments, photos
from dbnet_mm.utils.errors import InputError, TrainingDiverged

_HEADLESS_HINT = """OpenCV's desktop build cannot load here. Use the headless one:
  pip uninstall -y opencv-python
  pip install --force-reinstall --no-deps opencv-python-headless"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("dbnet-mm", description="Find image regions from phrases.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for declare in (*photos.COMMANDS, *experiments.COMMANDS):
        name = (declare.__name__).lstrip("_")
        declare(commands.add_parser(name, help=declare.__doc__, description=declare.__doc__))
    return parser


def _message(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    # A loader worker's error arrives with its traceback in the text.
    return str(error).rpartition(f"{type(error).__name__}: ")[2].strip()


def main(arguments: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(arguments)
    # Importing torch makes a million lasting objects, which are not worth scanning.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    logging.raiseExceptions = False  # a full disk is reported once, not for each line of the log
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a phrase may not fit the locale
    try:
        return args.run(args) or 0
    except BrokenPipeError:  # as in `dbnet-mm detect ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (InputError, TrainingDiverged, OSError) as error:
        print(f"error: {_message(error)}", file=sys.stderr)
        return 1
    except MemoryError:
        print("error: there is not enough memory.", file=sys.stderr)
        return 1
    except ImportError as error:
        if "libGL" not in str(error) and "libgthread" not in str(error):
            raise
        print(f"error: {error}\n{_HEADLESS_HINT}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    finally:
        distributed = sys.modules.get("torch.distributed")
        if distributed and getattr(distributed, "is_initialized", bool)():
            distributed.destroy_process_group()
