"""What the search and tiling benchmarks share: COCO's labels, and a model that remembers."""

import argparse
import hashlib
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from dbnet_mm import PhraseInferencer
from dbnet_mm.data.tables.cache import open_table
from dbnet_mm.models.structures import Regions
from dbnet_mm.utils.files import atomic_file

Labels = dict[str, dict[str, list[list[float]]]]  # photo: class: boxes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, required=True, help="photos with complete labels")
    parser.add_argument("--model")
    parser.add_argument("--cache", type=Path, default="work_dirs/encoded", help="one a model")


def read_labels(source: Path) -> Labels:
    table, labels = open_table(source), {}
    for image in range(len(table.image_ids)):
        rows, own = table.regions_of(image), defaultdict(list)
        for phrase, box in zip(table.region_phrases[rows], table.boxes[rows].tolist(), strict=True):
            own[table.phrases[phrase]].append(box)
        labels[str(Path(table.image_paths[image]).resolve())] = dict(own)
    return dict(sorted(labels.items()))


def remembering_inferencer(model: str | None, cache: Path) -> PhraseInferencer:
    """Keeps step 1 on disk, by the pixels, so that a run continues where the last one stopped."""
    finder = PhraseInferencer(model, batch_size=1)
    encode, folder = finder.model.encode_regions, cache / finder.stored.fingerprint()[:16]

    def remembered(images: list[torch.Tensor], boxes: Any = None) -> Regions:
        key = hashlib.sha256(images[0].contiguous().numpy().tobytes() + repr(boxes).encode())
        if not (file := folder / f"{key.hexdigest()[:32]}.pt").exists():
            with atomic_file(file) as draft:
                torch.save(list(encode(images, boxes)), draft)
        return Regions(*torch.load(file, weights_only=True))

    finder.model.encode_regions = remembered
    return finder
