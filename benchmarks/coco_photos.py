"""What the search and tiling benchmarks share: COCO's labels, and a model that remembers."""

import argparse
from collections import defaultdict
from pathlib import Path

from tower_outputs import TowerOutputs

from dbnet_mm import PhraseInferencer
from dbnet_mm.data.tables.cache import open_table

Labels = dict[str, dict[str, list[list[float]]]]  # photo: class: boxes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, required=True, help="photos with complete labels")
    parser.add_argument("--model")
    parser.add_argument("--cache", type=Path, default="work_dirs/accuracy")


def read_labels(source: Path) -> Labels:
    table, labels = open_table(source), {}
    for image in range(len(table.image_ids)):
        rows, own = table.regions_of(image), defaultdict(list)
        for phrase, box in zip(table.region_phrases[rows], table.boxes[rows].tolist(), strict=True):
            own[table.phrases[phrase]].append(box)
        labels[str(Path(table.image_paths[image]).resolve())] = dict(own)
    return dict(sorted(labels.items()))


def remembering_inferencer(model: str | None, cache: Path) -> PhraseInferencer:
    """Keeps the towers' outputs on disk, so that a run continues where the last one stopped."""
    finder = PhraseInferencer(model, "cpu")
    TowerOutputs(cache).attach(finder.model)
    return finder
