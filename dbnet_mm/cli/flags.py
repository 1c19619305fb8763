"""Flags that several commands share."""

import argparse
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from dbnet_mm.apis.data_options import DataOptions
from dbnet_mm.utils.errors import import_modules

if TYPE_CHECKING:
    from mmengine.config import Config

    from dbnet_mm.inference.inferencer import PhraseInferencer

SPLITS = ("train", "val", "test", "all")


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def add_data(parser: ArgumentParser, flag: str = "--data", **settings: Any) -> None:
    parser.add_argument(
        flag, metavar="SOURCE", help="a dataset folder or annotation file", **settings
    )
    parser.add_argument("--images", metavar="DIR", help="the image folder, if it is elsewhere")
    parser.add_argument("--split-file", metavar="FILE", help="a split file other than SOURCE's own")
    parser.add_argument(
        "--spelling", action=argparse.BooleanOptionalAction, help="correct spelling with Enchant"
    )


def add_proposals(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--proposals", metavar="PATH", help="a folder of EdgeBox files or an mmdet proposal file"
    )


def data_options(args: Namespace) -> DataOptions:
    optional = (getattr(args, name, None) for name in ("proposals", "val_data", "val_images"))
    proposals, val_data, val_images = optional
    return DataOptions(
        args.data, args.images, args.split_file, proposals, args.spelling, val_data, val_images
    )


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--cfg-options",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="override config values, as in mmdet",
    )


def options(args: Namespace) -> dict[str, Any]:
    if not args.cfg_options:
        return {}
    from dbnet_mm.apis.config import parse_options

    return parse_options(args.cfg_options)


def add_optional(parser: ArgumentParser, name: str, help: str) -> None:
    """A positional that may be left out. With nargs="?", it could not follow a flag."""
    parser.add_argument(name, metavar=f"[{name}]", help=help).required = False


def add_config(parser: ArgumentParser, without: str | None = None) -> None:
    """``without`` makes it optional, and says what happens then."""
    text = "a config file, or the name of a shipped one"
    if without:
        add_optional(parser, "config", f"{text}; without one, {without}")
    else:
        parser.add_argument("config", help=text)
    add_options(parser)


def add_compile(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--compile", action="store_true", help="compile the image towers, for a long run on a GPU"
    )


def add_runner(parser: ArgumentParser) -> None:
    add_compile(parser)
    parser.add_argument("--work-dir", metavar="DIR", help="default: work_dirs/<config name>")
    parser.add_argument("--launcher", choices=("none", "pytorch", "slurm", "mpi"), default="none")
    parser.add_argument("--local_rank", "--local-rank", type=int, help=argparse.SUPPRESS)


def overrides(args: Namespace) -> dict[str, Any]:
    """Those of ``--cfg-options``, ``--work-dir`` and ``--compile``."""
    settings = options(args)
    if work_dir := getattr(args, "work_dir", None):
        settings["work_dir"] = work_dir
    if getattr(args, "compile", False):
        settings["default_hooks.compile"] = {"type": "CompileHook"}
    return settings


def config(args: Namespace) -> "Config":
    from dbnet_mm.apis.config import load_config

    return load_config(args.config, overrides(args))


def add_model(parser: ArgumentParser, default: str = "OWL-ViT with SigLIP 2") -> None:
    parser.add_argument(
        "--model", help=f"a model folder, a checkpoint, an OWL-ViT or OWLv2; default: {default}"
    )
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module that registers the model's custom components",
    )


def add_device(parser: ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu or cuda:1; default: the GPU, if there is one")
    parser.add_argument(
        "--fp32",
        action="store_true",
        help="stay in float32 where bfloat16 or 8-bit arithmetic would be faster",
    )


def precision(args: Namespace) -> str:
    return "fp32" if args.fp32 else "auto"


def inferencer(args: Namespace, tiles: int | None = None) -> "PhraseInferencer":
    from dbnet_mm.inference.inferencer import PhraseInferencer

    import_modules(args.imports)
    finder = PhraseInferencer(args.model, args.device, precision(args), tiles=tiles)
    return finder.compile() if getattr(args, "compile", False) else finder
