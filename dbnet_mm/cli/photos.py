"""Commands that use a model on photos."""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections import Counter
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from dbnet_mm.cli import flags
from dbnet_mm.utils.errors import InputError, import_modules, require_extra

if TYPE_CHECKING:
    from dbnet_mm.inference.inferencer import PhraseInferencer
    from dbnet_mm.search.index import PhraseIndex, Update

_INDEX_MODEL = "the index's, else that of detect"
_NO_PHRASE = "Give at least one phrase, with --text or in a --texts-file."


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # a shell leaves the ~ of --json=~/x alone


def _failure_status(failures: int, total: int) -> int:
    if failures:
        _note(f"error: {failures:,} of {total:,} images could not be read.")
    return 1 if failures else 0


def _note(text: str) -> None:
    """Remarks go to standard error, so that standard output holds only results."""
    if text:
        print(text, file=sys.stderr)


def _add_exclude(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--exclude", action="append", metavar="GLOB", help="leave out these files or folders"
    )


def _add_not(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--not",
        dest="not_",
        action="append",
        default=[],
        metavar="PHRASE",
        help="drop what fits this phrase better; repeatable",
    )


def _phrases(args: Namespace) -> list[str]:
    """Those of ``--text`` and ``--texts-file``, each once."""
    from dbnet_mm.inference import inputs

    for flag, typed in (("--text", args.text), ("--not", args.not_)):
        for phrase in typed:
            inputs.refuse_list(phrase, f"Repeat {flag} for each.")
    listed = inputs.read_phrases(args.texts_file) if args.texts_file else []
    texts = inputs.checked_phrases([*args.text, *listed])
    if not texts and (args.texts_file or not (args.model or args.examples)):
        raise InputError(_NO_PHRASE)
    return list(dict.fromkeys(texts))


def _taught_inferencer(args: Namespace) -> "PhraseInferencer":
    """The model with any ``--examples``, which is saved if that was asked for."""
    if not args.examples:
        if args.save or args.example_images:
            raise InputError("--save and --images go with --examples.")
        return flags.inferencer(args)
    from dbnet_mm.data.tables.cache import describe, open_table
    from dbnet_mm.utils.outputs import check_output_folder, require_new_folder

    if args.save:
        require_new_folder(args.save)
        check_output_folder(args.save)
    table = open_table(args.examples, args.example_images)
    _note(f"{describe(table)}\nThe boxes of every split are examples.")
    inferencer = flags.inferencer(args, tiles=args.tiles)
    inferencer.teach_from(table)
    if args.save:
        inferencer.save(args.save)
        _note(f"The model is in {args.save}")
    return inferencer


def _detect(parser: ArgumentParser) -> None:
    """Find phrases in photos."""
    add = parser.add_argument
    add("images", nargs="*", type=_path, metavar="IMAGE", help="files or folders")
    add(
        "--text",
        action="append",
        default=[],
        metavar="PHRASE",
        help="repeatable; default: the model's classes",
    )
    add("--texts-file", type=_path, metavar="FILE", help="one phrase a line")
    add("--examples", type=_path, metavar="SOURCE", help="a dataset whose labels become classes")
    add("--images", dest="example_images", metavar="DIR", help="its photos, if they are elsewhere")
    add("--save", type=_path, metavar="DIR", help="write the model with those classes")
    _add_not(parser)
    add("--threshold", type=float, help="the least score; default: the model's own")
    add("--top-k", type=flags.positive_int, metavar="K", help="the best K boxes of each phrase")
    add("--nms-iou", type=float, metavar="X", help="boxes that overlap by more are one object")
    add("--one-label", action="store_true", help="give each object its best phrase only")
    add("--tiles", type=flags.positive_int, metavar="N", help="also look at N x N tiles; 1: none")
    _add_exclude(parser)
    add("--out-dir", type=_path, metavar="DIR", help="draw the results")
    add("--json", type=_path, metavar="FILE", help="write JSON Lines")
    add("--labels", type=_path, metavar="DIR", help="write the photos and boxes as a new dataset")
    add("--format", choices=("coco", "yolo", "voc", "odvg"), help="of --labels; default: coco")
    flags.add_model(parser)
    flags.add_device(parser)
    flags.add_compile(parser)

    def run(args: Namespace) -> int:
        from dbnet_mm.inference.detect import Outputs, detect, list_images
        from dbnet_mm.inference.folders import describe_skipped
        from dbnet_mm.inference.options import Options

        # Everything is checked before the model is loaded, which takes seconds.
        if args.format and not args.labels:
            raise InputError("--format is that of the labels. Name their folder with --labels.")
        texts = _phrases(args)
        outputs = Outputs(args.out_dir, args.json, args.labels, args.format or "coco")
        options = Options(**{field.name: getattr(args, field.name) for field in fields(Options)})
        skipped: Counter[str] = Counter()
        if not (args.images or args.save):
            raise InputError("Name the photos or folders to look at.")
        images = list_images(args.images, options.exclude, outputs, skipped) if args.images else []
        outputs.check(images)
        inferencer = _taught_inferencer(args)
        if not images:
            return 0
        if args.examples or not texts:
            texts = list(dict.fromkeys([*inferencer.classes, *texts]))
        if not texts:
            raise InputError(_NO_PHRASE)
        failures = detect(inferencer, images, texts, options, outputs, skipped)
        _note(describe_skipped(skipped))
        return _failure_status(failures, len(images))

    parser.set_defaults(run=run)


def _open_index(args: Namespace, must_exist: bool) -> "PhraseIndex":
    require_extra("faiss", "search")
    if must_exist and not args.index.is_dir():
        raise InputError(f"The index {args.index} does not exist. Make it with `dbnet-mm index`.")
    from dbnet_mm.search.index import PhraseIndex

    import_modules(args.imports)
    regions = getattr(args, "regions", None)
    return PhraseIndex(args.index, args.model, regions, args.device, flags.precision(args))


def _report_update(update: "Update") -> int:
    from dbnet_mm.inference.folders import describe_skipped
    from dbnet_mm.utils.progress import printable

    for problem in update.unreadable:
        _note(f"error: {printable(problem)}")
    for folder, count in update.offline.items():
        print(f"{printable(folder)} may be unmounted, so its {count:,} photos stay. See --prune.")
    if update.exclude:
        print(f"Excluding {printable(', '.join(update.exclude))}")
    if skipped := describe_skipped(update.skipped):
        print(skipped)
    counts = {"added or changed": update.added, "removed": update.removed}
    counts |= {"unchanged": update.unchanged}
    counts |= {k: n for k, n in (("moved", update.moved), ("repaired", update.repaired)) if n}
    print(", ".join(f"{count:,} {name}" for name, count in counts.items()))
    failures = len(update.unreadable)
    return _failure_status(failures, failures + sum(counts.values()) - update.removed)


def _index(parser: ArgumentParser) -> None:
    """Store a folder's region features for search, or bring them up to date."""
    add = parser.add_argument
    add("folder", type=_path, metavar="FOLDER")
    add("--index", type=_path, required=True, metavar="DIR")
    add("--regions", type=flags.positive_int, help="kept a photo; default: what fits in 100 KB")
    add("--prune", action="store_true", help="drop photos of empty or missing folders")
    _add_exclude(parser)
    flags.add_model(parser, _INDEX_MODEL)
    flags.add_device(parser)
    flags.add_compile(parser)

    def run(args: Namespace) -> int:
        from dbnet_mm.apis.ranks import join_torchrun

        is_first = join_torchrun() == 0
        index = _open_index(args, must_exist=False)
        if args.compile:
            index.inferencer.compile()
        update = index.update(args.folder, args.prune, args.exclude)
        return _report_update(update) if is_first else 0

    parser.set_defaults(run=run)


def _search(parser: ArgumentParser) -> None:
    """Find the indexed photos that best show a phrase, or are most like an example."""
    add = parser.add_argument
    add("phrase", nargs="?", metavar="PHRASE", help="optional with --like")
    add("--index", type=_path, required=True, metavar="DIR")
    add("--like", type=_path, metavar="PHOTO", help="find more of what this photo shows")
    add("--box", type=float, nargs=4, metavar=("X1", "Y1", "X2", "Y2"), help="the part of PHOTO")
    _add_not(parser)
    add("--top-k", type=flags.positive_int, metavar="K", help="the best K photos; default: 10")
    add("--threshold", type=float, help="the least score; default: the model's, or 0 with --top-k")
    add("--json", type=_path, metavar="FILE", help="write JSON Lines")
    add("--sheet", type=_path, metavar="FILE.jpg", help="draw a contact sheet")
    flags.add_model(parser, "the index's")
    flags.add_device(parser)

    def run(args: Namespace) -> None:
        from dbnet_mm.inference.options import Options
        from dbnet_mm.search.report import check_outputs, report_hits

        check_outputs(args.json, args.sheet, args.like)
        index, like = _open_index(args, must_exist=True), args.like
        if like:
            from dbnet_mm.inference.examples import find_example

            like = find_example(index.inferencer, like, args.box, args.phrase)
            _note("Looking for more like --box {:.0f} {:.0f} {:.0f} {:.0f}".format(*like.box))
        hits = index.search(args.phrase, args.top_k, args.threshold, args.not_, like, args.box)
        report_hits(hits, args.json, args.sheet)
        least = Options(args.threshold, args.top_k).least_score(index.inferencer.threshold)
        if least and not hits:
            _note(f"No photo scores {least:.3g} or more. For the nearest ones, add --threshold 0.")

    parser.set_defaults(run=run)


def _serve(parser: ArgumentParser) -> None:
    """Try a model, or search an index, in the browser."""
    parser.add_argument(
        "--index", type=_path, metavar="DIR", help="add a search tab for this index"
    )
    parser.add_argument("--host", default="127.0.0.1", help="default: this machine only")
    parser.add_argument("--port", type=flags.positive_int, default=7860)
    flags.add_model(parser, _INDEX_MODEL)
    flags.add_device(parser)

    def run(args: Namespace) -> None:
        require_extra("gradio", "serve")
        from dbnet_mm.web.actions import Page
        from dbnet_mm.web.page import serve

        index = _open_index(args, must_exist=True) if args.index else None
        serve(
            Page(index.inferencer if index else flags.inferencer(args), index), args.host, args.port
        )

    parser.set_defaults(run=run)


def _export(parser: ArgumentParser) -> None:
    """Write the region encoder and the phrase encoder as ONNX."""
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    parser.add_argument(
        "--int8", action="store_true", help="store and run the pretrained towers in 8 bits"
    )
    flags.add_model(parser)

    def run(args: Namespace) -> None:
        require_extra("onnxscript", "export")
        from dbnet_mm.storage.export import export
        from dbnet_mm.storage.model_folder import open_model

        import_modules(args.imports)
        export(open_model(args.model), args.out, int8=args.int8)
        print(f"Wrote {args.out}")

    parser.set_defaults(run=run)


COMMANDS = (_detect, _index, _search, _serve, _export)
