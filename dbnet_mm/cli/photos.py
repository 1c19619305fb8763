"""Commands that use a model on photos."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from dbnet_mm.cli import flags
from dbnet_mm.utils.errors import InputError, import_modules, require_extra

if TYPE_CHECKING:
    from dbnet_mm.search.index import PhraseIndex

_INDEX_MODEL = "the index's, else google/owlvit-base-patch32"


def _failure_status(failures: int, total: int) -> int:
    if failures:
        print(f"error: {failures:,} of {total:,} images could not be read.", file=sys.stderr)
    return 1 if failures else 0


def _detect(parser: ArgumentParser) -> None:
    """Find phrases in photos."""
    parser.add_argument("images", nargs="+", type=Path, metavar="IMAGE", help="files or folders")
    parser.add_argument("--text", action="append", default=[], metavar="PHRASE", help="repeatable")
    parser.add_argument("--texts-file", type=Path, metavar="FILE", help="one phrase a line")
    parser.add_argument("--threshold", type=float, help="the least score; default: the model's own")
    parser.add_argument(
        "--top-k", type=flags.positive_int, metavar="K", help="the best K boxes of each phrase"
    )
    parser.add_argument("--out-dir", type=Path, metavar="DIR", help="draw the results")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write JSON Lines")
    flags.add_model(parser)
    flags.add_device(parser)

    def run(args: Namespace) -> int:
        from dbnet_mm.inference import inputs

        listed = inputs.read_phrases(args.texts_file) if args.texts_file else []
        if not (texts := inputs.checked_phrases([*args.text, *listed])):
            raise InputError("Give at least one phrase, with --text or in a --texts-file.")
        images = [Path(str(image)) for image in inputs.expand_images(args.images)]

        from dbnet_mm.inference.detect import detect

        cut = args.threshold, args.top_k
        failures = detect(flags.inferencer(args), images, texts, *cut, args.out_dir, args.json)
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


def _index(parser: ArgumentParser) -> None:
    """Store a folder's region features for search, or bring them up to date."""
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--index", type=Path, required=True, metavar="DIR")
    parser.add_argument("--regions", type=flags.positive_int, help="kept a photo; default: 88")
    parser.add_argument(
        "--prune", action="store_true", help="drop photos of empty or missing folders"
    )
    flags.add_model(parser, _INDEX_MODEL)
    flags.add_device(parser)

    def run(args: Namespace) -> int:
        from dbnet_mm.apis.ranks import join_torchrun
        from dbnet_mm.utils.progress import printable

        is_first = join_torchrun() == 0
        update = _open_index(args, must_exist=False).update(args.folder, args.prune)
        if not is_first:
            return 0
        for problem in update.unreadable:
            print(f"error: {printable(problem)}", file=sys.stderr)
        for folder, count in update.offline.items():
            print(
                f"{printable(folder)} may be unmounted, so its {count:,} photos stay. See --prune."
            )
        counts = update.added, update.removed, update.unchanged
        print("{:,} added or changed, {:,} removed, {:,} unchanged".format(*counts))
        failures = len(update.unreadable)
        return _failure_status(failures, failures + update.added + update.unchanged)

    parser.set_defaults(run=run)


def _search(parser: ArgumentParser) -> None:
    """Find the indexed photos that best show a phrase."""
    parser.add_argument("phrase", metavar="PHRASE")
    parser.add_argument("--index", type=Path, required=True, metavar="DIR")
    parser.add_argument("--top-k", type=flags.positive_int, default=10, metavar="K")
    parser.add_argument("--threshold", type=float, default=0.0, help="the least score")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write JSON Lines")
    parser.add_argument("--sheet", type=Path, metavar="FILE.jpg", help="draw a contact sheet")
    flags.add_model(parser, "the index's")
    flags.add_device(parser)

    def run(args: Namespace) -> None:
        hits = _open_index(args, must_exist=True).search(args.phrase, args.top_k, args.threshold)
        from dbnet_mm.search.report import report_hits

        report_hits(hits, args.json, args.sheet)

    parser.set_defaults(run=run)


def _serve(parser: ArgumentParser) -> None:
    """Try a model, or search an index, in the browser."""
    parser.add_argument("--index", type=Path, metavar="DIR", help="add a search tab for this index")
    parser.add_argument("--host", default="127.0.0.1", help="default: this machine only")
    parser.add_argument("--port", type=flags.positive_int, default=7860)
    flags.add_model(parser, _INDEX_MODEL)
    flags.add_device(parser)

    def run(args: Namespace) -> None:
        require_extra("gradio", "serve")
        from dbnet_mm.web.page import Page, serve

        index = _open_index(args, must_exist=True) if args.index else None
        serve(
            Page(index.inferencer if index else flags.inferencer(args), index), args.host, args.port
        )

    parser.set_defaults(run=run)


def _export(parser: ArgumentParser) -> None:
    """Write the region encoder and the phrase encoder as ONNX."""
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    flags.add_model(parser)

    def run(args: Namespace) -> None:
        require_extra("onnxscript", "export")
        from dbnet_mm.storage.export import export
        from dbnet_mm.storage.model_folder import open_model

        import_modules(args.imports)
        export(open_model(args.model), args.out)
        print(f"Wrote {args.out}")

    parser.set_defaults(run=run)


COMMANDS = (_detect, _index, _search, _serve, _export)
