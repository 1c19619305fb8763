"""How much of what is found in six photos alone is found in one strip of them.

python benchmarks/tiling.py --data COCO_ANNOTATIONS

An object is a labelled box that a detection of its class overlaps by half, at the model's own
threshold. A strip's photos are scaled to one height, and every class is asked of it. The last row
hides the joins between them from the tiler, which is then as blind as in a true panorama.
"""

import argparse
import random
from unittest.mock import patch

import numpy as np
import torch
from coco_photos import add_arguments, read_labels, remembering_inferencer
from common import print_table
from PIL import Image

from dbnet_mm.ops.boxes import pairwise_iou
from dbnet_mm.utils.images import read_image

_PHOTOS, _HEIGHT = 6, 480

Truth = tuple[str, list[float]]  # class and box


def matched(truths: list[Truth], found: list[dict]) -> tuple[set[int], int, int]:
    """The truths that are found, the further boxes on those, and the boxes on nothing."""
    hit, repeats, false = set(), 0, 0
    boxes = torch.tensor([box for _, box in truths]).reshape(-1, 4)
    for detection in sorted(found, key=lambda d: -d["score"]):
        overlaps = pairwise_iou(torch.tensor([detection["box"]]), boxes)[0].tolist()
        near = [i for i, iou in enumerate(overlaps) if iou >= 0.5]
        near = [i for i in near if truths[i][0] == detection["phrase"]]
        if free := set(near) - hit:
            hit.add(max(free, key=overlaps.__getitem__))
        else:
            repeats, false = repeats + bool(near), false + (not near)
    return hit, repeats, false


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--strips", type=int, nargs=2, default=(0, 8), metavar=("FIRST", "END"))
    args = parser.parse_args()
    labels, finder = read_labels(args.data), remembering_inferencer(args.model, args.cache)
    names = sorted({name for own in labels.values() for name in own})
    photos = random.Random(0).sample(list(labels), len(labels))

    titles = "Alone", "Strip, --tiles 1", "Strip", "Strip, joins ignored"
    totals = {title: np.zeros(4, int) for title in titles}
    for strip in range(*args.strips):
        pieces, truths, alone = [], [], []
        for photo in photos[strip * _PHOTOS : (strip + 1) * _PHOTOS]:
            pixels, left = read_image(photo), sum(piece.shape[1] for piece in pieces)
            scale, shift = _HEIGHT / len(pixels), np.array([left, 0, left, 0])
            size = round(pixels.shape[1] * scale), _HEIGHT
            pieces.append(np.array(Image.fromarray(pixels).resize(size)))
            for name, boxes in labels[photo].items():
                truths += [(name, box) for box in (np.array(boxes) * scale + shift).tolist()]
            for detection in finder(pixels, names)[0]["detections"]:
                alone.append(
                    detection | {"box": (np.array(detection["box"]) * scale + shift).tolist()}
                )
        joined, reference = np.hstack(pieces), matched(truths, alone)[0]
        runs = [alone, finder(joined, names, tiles=1)[0]["detections"]]
        runs.append(finder(joined, names)[0]["detections"])
        with patch("dbnet_mm.inference.tiling.find_panels", return_value=[(0, joined.shape[1])]):
            runs.append(finder(joined, names)[0]["detections"])
        for total, found in zip(totals.values(), runs, strict=True):
            hit, repeats, false = matched(truths, found)
            total += len(hit & reference), len(hit), repeats, false

    header = ["", "Of those found alone", "Objects", "Second boxes", "False boxes"]
    rows = ([k, f"{t[0] / totals['Alone'][0]:.1%}", *map(str, t[1:])] for k, t in totals.items())
    print_table(header, rows)


if __name__ == "__main__":
    main()
