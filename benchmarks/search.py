"""Search against detect, search by example, and the time for a million regions.

python benchmarks/search.py --data COCO_ANNOTATIONS

The million regions are the real ones of these photos, repeated with noise.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from coco_photos import Labels, add_arguments, read_labels, remembering_inferencer
from common import machine, print_table, seconds

from dbnet_mm import PhraseIndex
from dbnet_mm.search.planning import FileState
from dbnet_mm.search.segments import Encoding
from dbnet_mm.search.store import Entry, IndexStore

_LEAST_PHOTOS = 4  # of a class, for it to be searched by example


def size_of(index: PhraseIndex) -> int:
    return sum(file.stat().st_size for file in index.folder.rglob("*") if file.is_file())


def against_detect(index: PhraseIndex, labels: Labels, names: list[str]) -> None:
    """For each phrase that detect finds in a photo, its best score there and in the index."""
    finder = index.inferencer
    hits = {
        name: {h["image"]: h["score"] for h in index.search(name, len(labels))} for name in names
    }
    pairs = [
        (hits[d["phrase"]][result["image"]], d["score"], d["phrase"], Path(result["image"]).name)
        for result in finder(list(labels), names, finder.threshold, top_k=1)
        for d in result["detections"]
    ]
    lost = sum(ours < theirs * 2 / 3 for ours, theirs, *_ in pairs)
    error = statistics.median(abs(ours - theirs) for ours, theirs, *_ in pairs)
    print(f"\n{lost} of {len(pairs)} matches lose a third; the median difference is {error:.4f}")
    worst = sorted(pairs, key=lambda pair: pair[0] / pair[1])[:5]
    rows = (
        [phrase, photo, f"{theirs:.3f}", f"{ours:.3f}"] for ours, theirs, phrase, photo in worst
    )
    print_table(["Worst phrases", "Photo", "detect", "search"], rows)


def ranking_figures(hits: list, relevant: set[str], threshold: float) -> list[float]:
    """Average precision, then the right and the wrong hits above the threshold."""
    is_right = np.array([hit["image"] in relevant for hit in hits])
    precisions = is_right.cumsum() / np.arange(1, len(hits) + 1)
    passes = np.array([hit["score"] >= threshold for hit in hits])
    return [precisions[is_right].mean(), (passes & is_right).sum(), (passes & ~is_right).sum()]


def by_example(index: PhraseIndex, labels: Labels, names: list[str]) -> None:
    """Each class's example is its largest box. The example's own photo does not count."""
    figures: dict[str, list] = {"The name": [], "One box": [], "Both": []}
    relevant_count = 0
    for name in names:
        boxes = [(photo, box) for photo, own in labels.items() for box in own.get(name, ())]
        if len(relevant := {photo for photo, _ in boxes}) < _LEAST_PHOTOS:
            continue
        photo, box = max(boxes, key=lambda b: (b[1][2] - b[1][0]) * (b[1][3] - b[1][1]))
        example, relevant_count = {"like": photo, "box": box}, relevant_count + len(relevant) - 1
        queries = {"phrase": name}, example, {"phrase": name} | example
        for rows, query in zip(figures.values(), queries, strict=True):
            hits = [h for h in index.search(top_k=len(labels), **query) if h["image"] != photo]
            rows.append(ranking_figures(hits, relevant, index.inferencer.threshold))
    print(f"\n{len(figures['Both'])} classes")
    table = []
    for title, rows in figures.items():
        precision_sum, right, wrong = np.sum(rows, 0)
        shares = precision_sum / len(rows), right / (right + wrong), right / relevant_count
        table.append([title, *(f"{share:.1%}" for share in shares)])
    print_table(["Query", "Mean AP over photos", "Precision at the threshold", "Recall"], table)


def grow(index: PhraseIndex, regions: int) -> int:
    """Add noisy copies of the index's rows until it has ``regions``. Returns how many it has."""
    store, rng = IndexStore(index.folder), np.random.default_rng(0)
    real = store.sample(10_000)
    encoding = Encoding(store.settings()["encoding"], real[0].shape[1])
    stacked = np.concatenate(real)
    noise = 0.2 * stacked.std() * rng.standard_normal((2 * len(stacked), stacked.shape[1]), "f4")
    copies = -(-regions // len(stacked))
    for copy in range(1, copies):
        vectors = stacked + noise[(first := rng.integers(len(stacked))) : first + len(stacked)]
        entries = [
            Entry(f"/copies/{copy}/{n}.jpg", FileState("", ""), np.zeros((len(rows), 4)))
            for n, rows in enumerate(real)
        ]
        store.commit([store.write(entries, vectors, encoding.rung_for(vectors))])
    store.tidy()
    return copies * len(stacked)


def timing(index: PhraseIndex, names: list[str], regions: int) -> None:
    print(f"\n{grow(index, regions):,} regions, {size_of(index) / 1e9:.2f} GB; {machine()}")
    command = [sys.executable, "-m", "dbnet_mm", "search", "--index", index.folder]
    unseen = [f"{name} number {n}" for n, name in enumerate(names[:10], np.random.randint(10**6))]
    index.inferencer.encode_phrases(names)  # so that they have been asked before
    fresh = PhraseIndex(index.folder)
    works = {
        "The first query, of a phrase asked before": [lambda: fresh.search(names[0])],
        "A phrase asked before": [lambda n=n: fresh.search(n, 10) for n in names],
        "The same, with --not": [lambda n=n: fresh.search(n, 10, not_=names[0]) for n in names[1:]],
        "The first new phrase": [lambda: fresh.search(unseen[0])],
        "A new phrase": [lambda n=n: fresh.search(n, 10) for n in unseen[1:-1]],
        "The whole command, a phrase asked before": [
            lambda: subprocess.run([*command, names[0]], check=True, capture_output=True)
        ],
        "The whole command, a new phrase": [
            lambda: subprocess.run([*command, unseen[-1]], check=True, capture_output=True)
        ],
    }
    rows = []
    for title, each in works.items():
        before = sum(os.times()[:4])
        times = 1e3 * np.array([seconds(work) for work in each])
        processor = 1e3 * (sum(os.times()[:4]) - before) / len(each)
        rows.append([title, *(f"{ms:.0f}" for ms in (np.median(times), times.max(), processor))])
    print_table(["Query", "Median ms", "Slowest ms", "Processor ms, all cores"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--regions", type=int, default=1_000_000)
    parser.add_argument("--only", choices=("detect", "examples", "timing"))
    args = parser.parse_args()
    labels = read_labels(args.data)
    names = sorted({name for own in labels.values() for name in own})
    with tempfile.TemporaryDirectory() as folder:
        index = PhraseIndex(folder, remembering_inferencer(args.model, args.cache))
        for parent in {Path(photo).parent for photo in labels}:
            index.update(parent)
        print(f"{len(labels)} photos, {index.regions} regions each")
        print(f"On disk: {size_of(index) / len(labels) / 1e3:.1f} KB a photo")
        if args.only in (None, "detect"):
            against_detect(index, labels, names)
        if args.only in (None, "examples"):
            by_example(index, labels, names)
        if args.only in (None, "timing"):
            timing(index, names, args.regions)


if __name__ == "__main__":
    main()
