"""Search on a million real regions: time, agreement with brute force, and the cost of few regions.

python benchmarks/search.py --data FOLDER_IN_VISUAL_GENOME_LAYOUT

It indexes all 576 regions of as many photos as make a million, with the default model.
"""

import argparse
import random
import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch
from common import machine, memory_mb, print_table, seconds

from dbnet_mm import PhraseIndex, PhraseInferencer
from dbnet_mm.data.tables.cache import open_table
from dbnet_mm.data.tables.table import PhraseTable
from dbnet_mm.models.structures import Regions
from dbnet_mm.ops.boxes import pairwise_iou
from dbnet_mm.search.index import DEFAULT_REGIONS

ALL_REGIONS, QUERIES = 576, 100
KEPT = (16, 32, DEFAULT_REGIONS, 192, ALL_REGIONS)


class Witness(PhraseInferencer):
    """Scores the features in float32 as they pass, for the reference rankings."""

    def watch(self, table: PhraseTable, images: np.ndarray, queries: list[str]) -> None:
        self.table, self.images, self.queries = table, iter(images), self.encode_phrases(queries)
        self.best: list[list[list[float]]] = []  # photo, kept, query
        self.hits: list[list[bool]] = []  # own phrase, kept
        self.memory: list[float] = []

    def encode_pixels(self, pixels: list, boxes: None = None) -> Regions:
        regions = super().encode_pixels(pixels)
        for i in range(len(pixels)):
            one, rows = (
                Regions(*(c[i : i + 1] for c in regions)),
                self.table.regions_of(next(self.images)),
            )
            logits = self.score(one, self.queries)[0]
            self.best.append([logits[:, :kept].amax(1).tolist() for kept in KEPT])
            if len(self.best) <= 300:
                self._localize(one, rows)
            self.memory.append(memory_mb("RssAnon"))
        return regions

    def _localize(self, one: Regions, rows: slice) -> None:
        own, owner = np.unique(self.table.region_phrases[rows], return_inverse=True)
        logits = self.score(one, self.model.encode_phrases(self.table.phrases.take(own)))[0].cpu()
        near = pairwise_iou(torch.tensor(self.table.boxes[rows]), one.boxes[0].cpu()) >= 0.5
        for phrase, row in enumerate(logits):
            self.hits.append([near[owner == phrase, row[:k].argmax()].any().item() for k in KEPT])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--regions", type=int, default=1_000_000)
    args = parser.parse_args()
    table, finder = open_table(args.data), Witness()
    images = table.split_images("train")[: -(-args.regions // ALL_REGIONS)]
    phrases = table.phrases.take(
        np.unique(table.region_phrases[table.object_rows(table.split_images("val"))[0]])
    )
    queries = random.Random(0).sample([p for p in phrases if len(p) < 40], QUERIES)
    finder.watch(table, images, queries)

    with tempfile.TemporaryDirectory() as scratch:
        photos = Path(scratch, "photos")
        photos.mkdir()
        for number, image in enumerate(images):
            (photos / f"{number:07}.jpg").symlink_to(table.image_paths[image])
        index = PhraseIndex(Path(scratch, "index"), finder, ALL_REGIONS)
        indexing = seconds(lambda: index.update(photos))
        size = sum(f.stat().st_size for f in index.folder.rglob("*") if f.is_file())
        finder.model.eval()  # forgets the encoded phrases, so each query pays for its text
        times = [seconds(lambda q=q: index.search(q)) for q in queries]
        found = [{int(Path(hit["image"]).stem) for hit in index.search(q)} for q in queries]

    tops = np.argsort(-np.array(finder.best), axis=0)[:10].transpose(1, 2, 0)  # kept, query, rank

    def shared(rankings: list) -> str:
        pairs = zip(rankings, tops[-1], strict=True)
        return f"{np.mean([len(set(a) & set(b)) / 10 for a, b in pairs]):.1%}"

    print(f"{machine()}\n{len(images) * ALL_REGIONS:,} real regions of {len(images):,} photos")
    print(f"Indexing: {len(images) / indexing:.1f} photos/s")
    print(f"On disk: {size / len(images) / ALL_REGIONS:.0f} bytes a region")
    quarters = ", ".join(f"{part.max():.0f}" for part in np.array_split(finder.memory, 4))
    print(f"Memory in each quarter of indexing: {quarters} MB")
    print(f"Query, with its text: median {statistics.median(times):.3f} s, worst {max(times):.3f}")
    print(f"Of brute force's top 10 photos in float32, found: {shared(found)}")
    recalls = np.mean(finder.hits, 0)
    rows = (
        [str(k), shared(top), f"{recall:.1%}"]
        for k, top, recall in zip(KEPT, tops, recalls, strict=True)
    )
    print_table(["Regions kept", "Top 10 photos shared with all 576", "Recall@1 at IoU 0.5"], rows)


if __name__ == "__main__":
    main()
