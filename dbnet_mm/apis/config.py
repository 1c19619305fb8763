"""Loading a config and pointing it at the user's data."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config, DictAction

from dbnet_mm.apis.data_options import DataOptions
from dbnet_mm.data.tables.cache import open_table
from dbnet_mm.data.tables.table import PhraseTable
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import PathLike

_LOADERS = ("train_dataloader", "val_dataloader", "test_dataloader")


def shipped_configs() -> Path:
    package = Path(__file__).resolve().parent.parent
    installed = package / ".mim" / "configs"
    return installed if installed.is_dir() else package.parent / "configs"


def _find(name: PathLike) -> Path:
    if Path(name).is_file():
        return Path(name)
    shipped = {file.stem: file for file in sorted(shipped_configs().glob("*.py"))}
    stem = str(name).removeprefix("configs/").removesuffix(".py")
    if stem not in shipped:
        raise InputError(f"There is no config {name}. The shipped ones are: {', '.join(shipped)}.")
    return shipped[stem]


def parse_options(options: Sequence[str]) -> dict[str, Any]:
    """``KEY=VALUE`` pairs, by the rules of mmdet's ``--cfg-options``."""
    parsed = {}
    for option in options:
        key, equals, value = option.partition("=")
        if not equals:
            raise InputError(f"--cfg-options takes KEY=VALUE, not {option!r}.")
        parsed[key] = DictAction._parse_iterable(value)
    return parsed


def load_config(name: PathLike, options: dict[str, Any] | None = None) -> Config:
    """``name`` is a file, or the name of a shipped config."""
    path = _find(name)
    # Lets a config elsewhere say _base_ = '{{$DBNET_MM_CONFIGS:configs}}/dbnet_r18_flickr.py'.
    os.environ.setdefault("DBNET_MM_CONFIGS", str(shipped_configs()))
    try:
        cfg = Config.fromfile(path, import_custom_modules=False)
        cfg.merge_from_dict(options or {})
    except Exception as error:  # a config is a program, and can fail in any way
        raise InputError(f"{path} cannot be loaded: {type(error).__name__}: {error}") from error
    cfg.setdefault("work_dir", str(Path("work_dirs") / path.stem))
    return cfg


def point_at_data(cfg: Config, data: DataOptions) -> None:
    given = {
        "data_root": data.source,
        "images": data.images,
        "split_file": data.split_file,
        "proposals": data.proposals,
        "spelling": data.spelling,
    }
    for loader in filter(cfg.get, _LOADERS):
        cfg[loader].dataset.update({k: v for k, v in given.items() if v is not None})
    if data.val_source and cfg.get("val_dataloader"):
        images = data.val_images or data.images
        cfg.val_dataloader.dataset.update(data_root=data.val_source, images=images, split_file=None)


def table_of(dataset: dict) -> PhraseTable:
    """The table that a dataset config will use."""
    settings = {k: dataset[k] for k in ("images", "split_file", "spelling", "seed") if k in dataset}
    return open_table(dataset["data_root"], **settings)
