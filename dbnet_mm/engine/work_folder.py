"""The files of a work folder, and how a new run takes it over from an earlier one."""

import re
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from mmengine.runner import Runner

from dbnet_mm.storage.model_folder import CARD_FILE
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import restore_folder
from dbnet_mm.utils.outputs import Kind, holds

MODEL_FOLDER = "model"
HISTORY_FILE = "validation.json"
PLOT_FILE = "calibration.png"
POINTER_FILE = "last_checkpoint"
# As a prefix of load_from: read tensors and plain values only, from a file or a model folder.
SAFE_SCHEME = "safe://"

_HISTORY = Kind("a run's validation figures", rb'(?s)\A\{\s*"figures": .*"kept": ')
_TAKEN_OVER = "dbnet_mm/work_folder_taken_over"


def list_checkpoints(folder: Path) -> list[Path]:
    """Oldest first. Every file of this name is complete."""
    files = [file for file in folder.glob("iter_*.pth") if re.fullmatch(r"iter_\d+", file.stem)]
    return sorted(files, key=lambda file: int(file.stem.removeprefix("iter_")))


def check_work_folder(folder: Path) -> None:
    """Refuse a folder in which the user has something else under a name that training needs."""
    model, history = folder / MODEL_FOLDER, folder / HISTORY_FILE
    restore_folder(model)
    is_empty = not model.exists() or (model.is_dir() and not any(model.iterdir()))
    if not is_empty and not (model / CARD_FILE).is_file():
        raise InputError(f"{model} exists and is not a model folder. Name another work folder.")
    if history.exists() and not (history.is_file() and holds(history, _HISTORY)):
        raise InputError(f"{history} was not written by training. Name another work folder.")


def continues_here(runner: Runner) -> bool:
    """Whether the run was resumed from the latest checkpoint of its own work folder."""
    checkpoints = list_checkpoints(Path(runner.work_dir))
    if not (runner.cfg.get("resume") and checkpoints):
        return False
    start = runner.cfg.get("load_from")
    return not start or checkpoints[-1].resolve() == Path(start.removeprefix(SAFE_SCHEME)).resolve()


def set_aside(runner: Runner, paths: Sequence[Path]) -> None:
    """Move those of ``paths`` that exist to a new ``earlier_*`` folder, and say so."""
    if paths := [path for path in paths if path.exists()]:
        prefix = time.strftime("earlier_%Y%m%d_%H%M%S_")
        shelf = Path(tempfile.mkdtemp(prefix=prefix, dir=runner.work_dir))
        for path in paths:
            path.rename(shelf / path.name)
        runner.logger.warning(f"Moved to {shelf}: {', '.join(path.name for path in paths)}")


def take_over(runner: Runner) -> None:
    """Make the work folder this run's. Rank 0 calls it before each output; it acts once.

    Until then an earlier run stays in place, so a run that fails early has changed nothing.
    """
    if runner.message_hub.get_info(_TAKEN_OVER):
        return
    folder = Path(runner.work_dir)
    if not continues_here(runner):
        names = [MODEL_FOLDER, POINTER_FILE]
        if (folder / HISTORY_FILE).exists():
            names += [HISTORY_FILE, PLOT_FILE]
        set_aside(runner, [*map(folder.joinpath, names), *list_checkpoints(folder)])
    runner.dump_config()
    runner.message_hub.update_info(_TAKEN_OVER, True, resumed=False)
