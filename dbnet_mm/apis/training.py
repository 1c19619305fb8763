"""Training, from a config to a model folder."""

import logging
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dist import broadcast_object_list, is_main_process
from mmengine.runner import Runner

from dbnet_mm.apis.config import import_components, table_of, with_data, with_settings
from dbnet_mm.apis.data_options import DataOptions
from dbnet_mm.apis.ranks import join_ranks
from dbnet_mm.apis.runners import (
    build_runner,
    config_faults,
    experiment_name,
    fit_to_machine,
    log_data,
)
from dbnet_mm.data.tables.table import PhraseTable
from dbnet_mm.engine.work_folder import SAFE_SCHEME, check_work_folder, list_checkpoints
from dbnet_mm.models.phrases.taught import FROM_DATA
from dbnet_mm.models.runtime.precision import gains_from_bfloat16
from dbnet_mm.text.wordings import bare_phrase
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import remove_drafts, sole_use_of
from dbnet_mm.utils.outputs import check_output_folder

_NO_VALIDATION = dict.fromkeys(("val_dataloader", "val_cfg", "val_evaluator"))
_FREQUENT = 5  # boxes of one description
_FEW_PHRASES, _MOST_TAUGHT = 50, 500
# For a config that does not inherit ours.
_NEEDED_HOOKS = {"step": {"type": "TrainingStepHook"}, "state": {"type": "TrainingStateHook"}}


def _split_settings(cfg: Config, has_val_source: bool) -> dict[str, Any]:
    """Which photos train and which validate. None does both, whatever its file is called."""
    if not cfg.get("val_dataloader"):
        return _NO_VALIDATION
    datasets = cfg.train_dataloader.dataset, cfg.val_dataloader.dataset
    train, val = tables = [table_of(dataset) for dataset in datasets]
    # A separate validation source frees the whole of an unsplit one.
    train_split, val_split = (
        "all" if has_val_source and not table.info.has_split else dataset.split
        for dataset, table in zip(datasets, tables, strict=True)
    )
    settings = {"train_dataloader.dataset.split": train_split}
    images, excluded = val.split_images(val_split), [*datasets[1].get("exclude", ())]
    images = images[~np.isin(val.image_ids[images], excluded)]
    trained = train.image_digests[train.split_images(train_split)]
    repeated = np.isin(val.image_digests[images], trained[trained != 0])
    if has_val_source and not len(images):
        raise InputError(f"{val.info.source}: the {val_split} split has no images.")
    if not len(val.object_rows(images[~repeated])[0]):
        return settings | _NO_VALIDATION
    return settings | {
        "val_dataloader.dataset.split": val_split,
        "val_dataloader.dataset.exclude": excluded + val.image_ids[images[repeated]].tolist(),
    }


def _frequent_phrases(phrases: list[str], counts: list[int]) -> list[str]:
    """The descriptions to teach as classes: all of a few, else the frequent ones, or one."""
    totals: Counter[str] = Counter()
    spelling: dict[str, str] = {}
    for phrase, count in zip(phrases, counts, strict=True):
        totals[spelling.setdefault(bare_phrase(phrase), phrase)] += count
    least = 1 if len(totals) <= _FEW_PHRASES else _FREQUENT
    ranked = totals.most_common(_MOST_TAUGHT)
    return [phrase for phrase, count in ranked if count >= least] or [ranked[0][0]]


def _taught_settings(cfg: Config) -> dict[str, Any]:
    """The data's classes, or its most frequent phrases, where the config asks for them."""
    if (cfg.model.get("taught") or {}).get("names") != FROM_DATA:
        return {}
    table = table_of(cfg.train_dataloader.dataset)
    rows = table.object_rows(table.split_images(cfg.train_dataloader.dataset.split))[0]
    phrases, counts = np.unique(table.region_phrases[rows], return_counts=True)
    if not len(phrases):
        raise InputError(f"{table.info.source}: the training split has no regions.")
    names = table.phrases.take(phrases)
    if not table.info.has_classes:
        names = _frequent_phrases(names, counts.tolist())
    return {"model.taught.names": names}


def _amp_settings(precision: str | None) -> dict[str, Any]:
    """Mixed precision is bfloat16 wherever that is faster, and otherwise float16 on a GPU."""
    if precision == "bf16":
        return {}
    if torch.cuda.is_available() and not gains_from_bfloat16(torch.device("cuda")):
        return {"optim_wrapper.type": "AmpOptimWrapper", "optim_wrapper.loss_scale": "dynamic"}
    return {"model.precision": "auto"}


def _starting_point(cfg: Config, resume: str | None) -> dict[str, Any]:
    """The Runner's ``resume`` and ``load_from``."""
    load_from = cfg.get("load_from") and str(cfg.load_from).removeprefix(SAFE_SCHEME)
    if resume is None and cfg.get("resume"):
        resume = load_from or "auto"
    if resume == "auto":
        resume = next(map(str, reversed(list_checkpoints(Path(cfg.work_dir)))), None)
    if not (start := resume or load_from):
        return {"resume": False, "load_from": None}
    if not Path(start).expanduser().exists():
        raise InputError(f"The checkpoint {start} does not exist.")
    return {"resume": bool(resume), "load_from": f"{SAFE_SCHEME}{Path(start).expanduser()}"}


def _describe_data(runner: Runner, cfg: Config) -> None:
    described: list[PhraseTable] = []
    for loader in filter(None, (cfg.train_dataloader, cfg.val_dataloader)):
        table = table_of(loader.dataset)
        if all(table.info.source != other.info.source for other in described):
            log_data(runner, table, table.split_images(loader.dataset.split))
            described.append(table)
    if not cfg.val_dataloader:
        message = "No annotated photo is held out from training, so nothing will be validated."
        runner.logger.log(logging.WARNING if runner.rank == 0 else logging.DEBUG, message)
    elif repeats := len(cfg.val_dataloader.dataset.exclude):
        runner.logger.info(f"Validation photos left out, as trained on or excluded: {repeats:,}")


def train(
    cfg: Config,
    data: DataOptions | None = None,
    resume: str | None = None,
    launcher: str = "none",
    amp: bool = False,
    auto_scale_lr: bool = False,
) -> Runner:
    """Train, and write ``cfg.work_dir/model``. ``cfg`` is left as it is.

    Args:
        resume: a checkpoint, or 'auto' for the work folder's latest if it has one.
        amp: use mixed precision wherever the hardware gains from it.
        auto_scale_lr: scale the rates by the batch size over ``auto_scale_lr.base_batch_size``.
    """
    data, work_dir = data or DataOptions(), Path(cfg.work_dir)
    import_components(cfg)
    check_output_folder(work_dir)
    with config_faults(cfg):
        cfg = with_data(cfg, data)
        # The tables are built before the ranks meet, so that none times out waiting.
        cfg = with_settings(cfg, _split_settings(cfg, bool(data.val_source)))
        cfg = with_settings(cfg, _taught_settings(cfg))
        loaders = filter(cfg.get, ("train_dataloader", "val_dataloader"))
        settings: dict[str, Any] = {name: fit_to_machine(cfg[name]) for name in loaders}
    settings |= {"launcher": launcher, "experiment_name": experiment_name(cfg)}
    settings["default_hooks"] = _NEEDED_HOOKS | cfg.get("default_hooks", {})
    if amp:
        settings |= _amp_settings(cfg.model.get("precision"))
    if auto_scale_lr:
        settings["auto_scale_lr.enable"] = True

    join_ranks(launcher, cfg.get("env_cfg", {}).get("dist_cfg", {}))
    with sole_use_of(work_dir, is_main_process()):
        start = [_starting_point(cfg, resume)]
        if is_main_process():
            remove_drafts(work_dir)
            check_work_folder(work_dir)
        broadcast_object_list(start)
        try:
            with config_faults(cfg):
                runner = build_runner(with_settings(cfg, settings | start[0]))
                _describe_data(runner, cfg)
                runner.train()
        finally:
            if is_main_process():
                remove_drafts(work_dir)
    return runner
