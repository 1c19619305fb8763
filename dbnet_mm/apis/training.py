"""Training, from a config to a model folder."""

import tempfile
import time
from pathlib import Path

import torch
from mmengine.config import Config
from mmengine.dist import broadcast_object_list, is_main_process
from mmengine.runner import Runner

from dbnet_mm.apis.config import point_at_data, table_of
from dbnet_mm.apis.data_options import DataOptions
from dbnet_mm.apis.ranks import join_ranks
from dbnet_mm.apis.runners import log_data, make_runner
from dbnet_mm.data.tables.table import PhraseTable
from dbnet_mm.engine.checkpoints import POINTER_FILE, SAFE_SCHEME, list_checkpoints
from dbnet_mm.engine.validation import HISTORY_FILE, MODEL_FOLDER, PLOT_FILE
from dbnet_mm.models.runtime.precision import gains_from_bfloat16
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import remove_drafts, sole_use_of


def _choose_splits(cfg: Config, data: DataOptions) -> list[PhraseTable]:
    """Opens the tables. A separate validation file frees the whole source for training."""
    train = cfg.train_dataloader.dataset
    tables = [table_of(train)]
    if not cfg.get("val_dataloader"):
        return tables
    val = cfg.val_dataloader.dataset
    if data.val_source:
        tables.append(table_of(val))
        for dataset, table in zip((train, val), tables, strict=True):
            if not table.info.has_split:
                dataset.split = "all"
    elif val.data_root == train.data_root and not len(tables[0].split_images(val.split)):
        cfg.val_dataloader = cfg.val_cfg = cfg.val_evaluator = None
    return tables


def _set_aside_earlier_run(work_dir: Path, load_from: str | None) -> str | None:
    """Moves an earlier run's model and checkpoints to a subfolder. Returns ``load_from``."""
    names = MODEL_FOLDER, POINTER_FILE, HISTORY_FILE, PLOT_FILE
    earlier = [*list_checkpoints(work_dir), *filter(Path.exists, map(work_dir.joinpath, names))]
    if not earlier:
        return load_from
    shelf = Path(tempfile.mkdtemp(prefix=time.strftime("earlier_%Y%m%d_%H%M%S_"), dir=work_dir))
    start = Path(load_from).resolve() if load_from else None
    for path in earlier:
        if start == path.resolve() or (start == work_dir.resolve() and path.name == MODEL_FOLDER):
            load_from = str(shelf / path.name)
        path.rename(shelf / path.name)
    print(f"{work_dir} held an earlier run. Its model and checkpoints are now in {shelf}.")
    return load_from


def _starting_point(cfg: Config) -> tuple[bool, str | None]:
    """Whether to resume, and the weights to read."""
    work_dir = Path(cfg.work_dir)
    load_from = cfg.get("load_from") and str(cfg.load_from).removeprefix(SAFE_SCHEME)
    remove_drafts(work_dir)
    if load_from and not Path(load_from).exists():
        raise InputError(f"The checkpoint {load_from} does not exist.")
    checkpoints = list_checkpoints(work_dir)
    if cfg.get("resume") == "auto" and checkpoints:
        return True, str(checkpoints[-1])
    resume = cfg.get("resume") is True and bool(load_from)
    if resume and checkpoints and checkpoints[-1].samefile(str(load_from)):
        return True, load_from
    return resume, _set_aside_earlier_run(work_dir, load_from)


def use_float16_if_needed(cfg: Config) -> None:
    """``--amp``. Mixed precision is the default already, except on GPUs without bfloat16."""
    if torch.cuda.is_available() and not gains_from_bfloat16(torch.device("cuda")):
        cfg.optim_wrapper.update(type="AmpOptimWrapper", loss_scale="dynamic")


def train(
    cfg: Config, data: DataOptions | None = None, resume: str | None = None, launcher: str = "none"
) -> Runner:
    """Train, and write ``cfg.work_dir/model``.

    ``resume`` is a checkpoint, or 'auto' for the work folder's latest if it has one.
    """
    data = data or DataOptions()
    point_at_data(cfg, data)
    cfg.test_dataloader = cfg.test_cfg = cfg.test_evaluator = None
    tables = _choose_splits(cfg, data)  # before the ranks meet, so that none times out waiting
    if resume == "auto" or (resume is None and cfg.get("resume") and not cfg.get("load_from")):
        cfg.resume = "auto"
    elif resume:
        cfg.resume, cfg.load_from = True, resume
    join_ranks(cfg, launcher)
    with sole_use_of(Path(cfg.work_dir), is_main_process()):
        start: list = [_starting_point(cfg) if is_main_process() else None]
        broadcast_object_list(start)
        cfg.resume, weights = start[0]
        cfg.load_from = weights and SAFE_SCHEME + weights
        runner = make_runner(cfg)
        for table, loader in zip(tables, (cfg.train_dataloader, cfg.val_dataloader), strict=False):
            log_data(runner, table, table.split_images(loader.dataset.split))
        if not cfg.val_dataloader:
            runner.logger.info("There are no validation images, so nothing will be validated.")
        runner.train()
    return runner
