"""Commands that use a model on photos."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from dbnet_mm.cli import flags
from dbnet_mm.errors import InputError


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
        from dbnet_mm.apis import inputs
        from dbnet_mm.files import refuse_overwrite

        listed = inputs.read_phrases(args.texts_file) if args.texts_file else []
        if not (texts := inputs.checked_phrases([*args.text, *listed])):
            raise InputError("Give at least one phrase, with --text or in a --texts-file.")
        if args.json and args.texts_file:
            refuse_overwrite(args.json, [args.texts_file])
        images = [Path(str(image)) for image in inputs.expand_images(args.images)]

        from dbnet_mm.apis.detect import detect

        cut = args.threshold, args.top_k
        failures = detect(flags.inferencer(args), images, texts, *cut, args.out_dir, args.json)
        return _failure_status(failures, len(images))

    parser.set_defaults(run=run)


COMMANDS = (_detect,)
