"""COCO AP from words alone, from example boxes, and fine-tuned, on datasets with classes.

    python benchmarks/teaching.py AQUARIUM BCCD [--untaught COCO] [--config dbnet_finetune_long]

Examples come from each set's train split. Every photo is encoded once, into the user's cache.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean

import numpy as np
from common import machine, print_table

from dbnet_mm import PhraseInferencer
from dbnet_mm.apis.config import load_config
from dbnet_mm.apis.data_options import DataOptions
from dbnet_mm.apis.fine_tuning import FOR_CLASSES
from dbnet_mm.apis.training import train
from dbnet_mm.data.dataset import VisualGenomePhraseDataset
from dbnet_mm.data.tables.cache import open_table
from dbnet_mm.data.transforms import PackPhraseInputs
from dbnet_mm.engine.judging import score_photos
from dbnet_mm.evaluation.classes import ClassScores

_DRAWS = 5
_BANDS = (0.1, 0.3, 0.5, 0.7, 0.9, 1.01)


def measure(
    finder: PhraseInferencer, source: Path, split: str, wording: Callable[[str], str] = str
) -> ClassScores:
    def reword(sample: dict) -> dict:
        return sample | {"text": list(map(wording, sample["text"]))}

    pipeline = [reword, PackPhraseInputs()]
    dataset = VisualGenomePhraseDataset(str(source), split, pipeline, test_mode=True, level=0)
    finder.model.photo_store = finder.stored.photo_store(finder.model)
    return score_photos(finder.model, dataset, finder.stored.card.nms_iou).coco


def ap_of(scores: ClassScores) -> float:
    return 100 * scores.as_json(None)["AP"]


def taught_by_examples(source: Path, count: int, seed: int, precision: str) -> PhraseInferencer:
    table, rng = open_table(source), np.random.default_rng(seed)
    finder = PhraseInferencer(precision=precision)
    images = table.split_images("train")
    rows, owners = table.object_rows(images)
    for phrase in np.unique(table.region_phrases[rows]):
        drawn = rng.permutation(np.flatnonzero(table.region_phrases[rows] == phrase))[:count]
        photos = table.image_paths.take(images[owners[drawn]])
        finder.teach(table.phrases[phrase], photos, table.boxes[rows[drawn], None])
    return finder


def by_examples(source: Path, args: argparse.Namespace) -> Iterator[tuple[str, str]]:
    for count, title in ((1, "One example box a class"), (5, "Five example boxes a class")):
        finders = (
            taught_by_examples(source, count, seed, args.precision) for seed in range(_DRAWS)
        )
        aps = [ap_of(measure(finder, source, args.split)) for finder in finders]
        yield title, f"{fmean(aps):.1f} ({min(aps):.1f} to {max(aps):.1f})"


def _plural(name: str) -> str:
    return name if name.endswith("s") else f"{name}s"


def _true_shares(scores: ClassScores) -> str:
    values = np.concatenate([result.scores for result in scores.classes.values()])
    is_true = np.concatenate([result.is_true for result in scores.classes.values()])
    true, total = (np.histogram(own, _BANDS)[0] for own in (values[is_true], values))
    return " / ".join(f"{100 * a / b:.0f}" if b else "-" for a, b in zip(true, total, strict=True))


def fine_tuned(source: Path, args: argparse.Namespace) -> Iterator[tuple[str, str]]:
    for part in ("train", "val"):  # so that the time is that of a run on encoded photos
        measure(PhraseInferencer(precision=args.precision), source, part)
    folder, start = args.work_dir / f"{args.config}-{source.name}", time.process_time()
    options = {"work_dir": str(folder), "model.precision": args.precision, "log_level": "WARNING"}
    train(load_config(args.config, options), DataOptions(str(source)))
    yield "Training / CPU seconds", f"{time.process_time() - start:.0f}"
    yield from figures_of(PhraseInferencer(folder, precision=args.precision), source, args)


def figures_of(
    finder: PhraseInferencer, source: Path, args: argparse.Namespace
) -> Iterator[tuple[str, str]]:
    scores = measure(finder, source, args.split)
    yield "Fine-tuned", f"{ap_of(scores):.1f}"
    for title, wording in (('"a X"', "a {}".format), ('"Xs"', _plural)):
        yield f"Asked as {title}", f"{ap_of(measure(finder, source, args.split, wording)):.1f}"
    if args.untaught:
        yield "Untaught classes, after", f"{ap_of(measure(finder, args.untaught, 'all')):.1f}"
    classes = scores.as_json(finder.threshold)["per_class"].values()
    recalls = [100 * own["recall"] for own in classes if own["truths"]]
    yield "Lowest recall of a class / %", f"{min(recalls):.0f}"
    yield "True boxes / %, by score band", _true_shares(scores)


def column(source: Path, args: argparse.Namespace) -> dict[str, str]:
    words = measure(PhraseInferencer(precision=args.precision), source, args.split)
    cells = {"Words alone": f"{ap_of(words):.1f}"}
    if args.only != "training":
        cells.update(by_examples(source, args))
    if args.only != "examples":
        cells.update(fine_tuned(source, args))
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sources", nargs="+", type=Path, metavar="SOURCE")
    parser.add_argument("--split", choices=("val", "test"), default="test")
    parser.add_argument("--untaught", type=Path, help="a set of other classes, such as COCO")
    parser.add_argument("--only", choices=("examples", "training"))
    parser.add_argument("--config", default=FOR_CLASSES)
    parser.add_argument("--precision", choices=("auto", "fp32"), default="auto")
    parser.add_argument("--work-dir", type=Path, default="work_dirs/teaching")
    args = parser.parse_args()
    columns = [column(source, args) for source in args.sources]
    print(machine())
    header = [f"COCO AP on {args.split}", *(source.name for source in args.sources)]
    print_table(header, ([title, *(own[title] for own in columns)] for title in columns[0]))
    if args.untaught:
        before = ap_of(measure(PhraseInferencer(precision=args.precision), args.untaught, "all"))
        print(f"Untaught classes, before: {before:.1f}")


if __name__ == "__main__":
    main()
