"""Loading a config, and deriving others from it."""

import copy
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config, DictAction

from dbnet_mm.apis.data_options import DataOptions
from dbnet_mm.data.tables.cache import open_table
from dbnet_mm.data.tables.table import PhraseTable
from dbnet_mm.storage.migrations import migrate_config
from dbnet_mm.utils.errors import InputError, import_modules
from dbnet_mm.utils.files import PathLike

_LOADERS = ("train_dataloader", "val_dataloader", "test_dataloader")


def shipped_configs() -> Path:
    package = Path(__file__).resolve().parent.parent
    installed = package / ".mim" / "configs"
    return installed.resolve() if installed.is_dir() else package.parent / "configs"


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


def with_settings(cfg: Config, settings: dict[str, Any]) -> Config:
    """A copy of ``cfg`` with these values, by dotted key."""
    merged = copy.deepcopy(cfg)
    merged.merge_from_dict(copy.deepcopy(settings))
    return merged


def import_components(cfg: Config) -> None:
    import_modules(cfg.get("custom_imports", {}).get("imports", []))


def load_config(name: PathLike, options: dict[str, Any] | None = None) -> Config:
    """``name`` is a file, or the name of a shipped config."""
    path = _find(name)
    # Lets a config elsewhere say _base_ = '{{$DBNET_MM_CONFIGS:configs}}/dbnet_r18_flickr.py'.
    os.environ.setdefault("DBNET_MM_CONFIGS", str(shipped_configs()))
    try:
        written = Config.fromfile(path, import_custom_modules=False)
        migrate_config(written)
        cfg = with_settings(written, options or {})
    except Exception as error:  # a config is a program, and can fail in any way
        raise InputError(f"{path} cannot be loaded: {type(error).__name__}: {error}") from error
    if options:
        from dbnet_mm.apis.config_keys import check_keys  # which imports all of mmdet

        import_components(cfg)
        check_keys(options, written, cfg)
    cfg.setdefault("work_dir", str(Path("work_dirs") / path.stem))
    return cfg


def config_without_model(options: dict[str, Any] | None = None) -> Config:
    """The settings for testing a stored model, which knows its own."""
    options = {"work_dir": "work_dirs/test"} | (options or {})
    return load_config(shipped_configs() / "_base_" / "adamw.py", options)


def with_data(cfg: Config, data: DataOptions) -> Config:
    """A copy of ``cfg`` whose loaders read the user's data."""
    given = {
        "data_root": data.source,
        "images": data.images,
        "split_file": data.split_file,
        "proposals": data.proposals,
        "spelling": data.spelling,
    }
    given = {key: value for key, value in given.items() if value is not None}
    datasets = dict.fromkeys(filter(cfg.get, _LOADERS), given)
    if data.val_source and "val_dataloader" in datasets:
        own = {"data_root": data.val_source, "images": data.val_images or data.images}
        datasets["val_dataloader"] = given | own | {"split_file": None}
    return with_settings(cfg, {f"{loader}.dataset": values for loader, values in datasets.items()})


def table_of(dataset: dict) -> PhraseTable:
    """The table that a dataset config will use."""
    settings = {k: dataset[k] for k in ("images", "split_file", "spelling", "seed") if k in dataset}
    return open_table(dataset["data_root"], **settings)
