"""Time and memory at Visual Genome's full size, and at a tenth of it, on generated data. Linux.

python benchmarks/scale.py --phrases FOLDER_OF_VISUAL_GENOME_JSON
"""

import argparse
import io
import json
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from common import machine, memory_mb, print_table, real_phrases, seconds
from PIL import Image

IMAGES, REGIONS_PER_IMAGE, TEST_IMAGES = 108_077, 50, 5_000
QUERIES, OWN_PHRASES, TEST_PHRASES = 775, 43, 177_000
SHARES = (0.1, 1.0)


def new_phrase(rng: random.Random, real: list[str]) -> str:
    """A real phrase, or the start of one with the end of another; one in a hundred has a typo."""
    phrase = rng.choice(real)
    if rng.random() < 0.6:
        first, second = phrase.split(), rng.choice(real).split()
        phrase = " ".join(first[: len(first) // 2 + 1] + second[len(second) // 2 :])
    if rng.random() < 0.01:
        place = rng.randrange(len(phrase) + 1)
        phrase = phrase[:place] + rng.choice("aeilnorst") + phrase[place + 1 :]
    return phrase


def generate(folder: Path, phrases: Path, share: float) -> None:
    rng, real, ids = random.Random(0), real_phrases(phrases), range(1, int(IMAGES * share) + 1)
    photo = io.BytesIO()
    Image.new("L", (800, 600), 128).save(photo, "JPEG", optimize=True)
    (folder / "images").mkdir(parents=True)
    with (folder / "region_descriptions.json").open("w") as file:
        for image in ids:
            (folder / "images" / f"{image}.jpg").write_bytes(photo.getvalue())
            regions = [
                {"region_id": image * 100 + n, "image_id": image, "phrase": new_phrase(rng, real)}
                | {k: 1 + int(rng.random() * 300) for k in ("x", "y", "width", "height")}
                for n in range(REGIONS_PER_IMAGE)
            ]
            file.write(("[" if image == 1 else ",") + json.dumps({"id": image, "regions": regions}))
        file.write("]")
    sizes = [{"image_id": image, "width": 800, "height": 600} for image in ids]
    (folder / "image_data.json").write_text(json.dumps(sizes))


def prepare(folder: Path) -> str:
    from dbnet_mm.data.tables.cache import open_table

    taken = seconds(lambda: open_table(folder, spelling=True))
    table = open_table(folder, spelling=True)
    sizes = f"{len(table.boxes):,} regions, {len(table.phrases):,} phrases"
    return f"{taken:.0f} s, {memory_mb('VmHWM') / 1024:.1f} GB ({sizes})"


def training_dataset(folder: Path, pipeline: tuple = ()) -> object:
    from dbnet_mm import plugin  # noqa: F401
    from dbnet_mm.data.dataset import VisualGenomePhraseDataset

    return VisualGenomePhraseDataset(str(folder), "train", pipeline, spelling=True, lazy_init=True)


def opening(folder: Path) -> str:
    return f"{seconds(training_dataset(folder).full_init):.2f} s"


def workers(folder: Path) -> str:
    from mmengine.dataset import pseudo_collate
    from torch.utils.data import DataLoader

    dataset = training_dataset(folder, ({"type": "mmdet.PackPhraseInputs"},))
    forked = {"num_workers": 2, "multiprocessing_context": "fork"}
    batches = iter(DataLoader(dataset, 4, shuffle=True, collate_fn=pseudo_collate, **forked))
    sizes = []
    for count in (100, 1900):
        for _ in range(count):
            next(batches)
        sizes.append(
            max(memory_mb("Private_Dirty", p.pid) for p in multiprocessing.active_children())
        )
    return "{:.0f} MB after 400 images, {:.0f} MB after 8,000".format(*sizes)


def text_work(folder: Path) -> str:
    import torch

    from dbnet_mm.models import CharCNN, RegionTextAssigner, RegionTextSampler

    torch.set_num_threads(1)
    dataset = training_dataset(folder)
    dataset.full_init()
    table, sampler, assigner, encoder = (
        dataset.table,
        RegionTextSampler(),
        RegionTextAssigner(),
        CharCNN(),
    )
    sampler.set_phrase_pool(table.phrases.take, dataset.phrase_counts())
    start = time.perf_counter()
    for image in range(1000):
        own = table.phrases.take(table.region_phrases[table.regions_of(image)][:OWN_PHRASES])
        batch = sampler.sample_phrases([own])
        assigner.similar(batch)
        encoder.tokenize(batch.texts)
    return f"{time.perf_counter() - start:.1f} ms"


def metric(share: float, boxes: int) -> str:
    import torch

    from dbnet_mm.data.tables.queries import ImageQueries
    from dbnet_mm.evaluation.metric import PhraseMetric

    rng, scorer, taken = np.random.default_rng(0), PhraseMetric(), 0.0
    levels = np.repeat(np.array([7, 6, 4], np.uint8), [OWN_PHRASES, 49, QUERIES - OWN_PHRASES - 49])
    labels = torch.arange(QUERIES).repeat_interleave(boxes)
    for order in range(int(TEST_IMAGES * share)):
        corners = rng.uniform(0, 400, (500, 2))
        regions = np.hstack([corners, corners + rng.uniform(30, 300, (500, 2))]).astype(np.float32)
        ids = rng.choice(int(TEST_PHRASES * share), QUERIES, replace=False)
        owners = ids[np.arange(REGIONS_PER_IMAGE) % OWN_PHRASES]
        truths = regions[:REGIONS_PER_IMAGE].round()
        queries = ImageQueries(order, order, ids, levels, truths, owners, owners < 0)
        scores = -np.sort(-rng.random((QUERIES, boxes), np.float32), axis=1)
        chosen = torch.from_numpy(regions)[torch.randint(500, labels.shape)]
        found = {"labels": labels, "bboxes": chosen, "scores": torch.from_numpy(scores.ravel())}
        start = time.perf_counter()
        scorer.process(None, [{"queries": queries, "pred_instances": found}])
        taken += time.perf_counter() - start
    with open(os.devnull, "w") as silence:
        os.dup2(silence.fileno(), 1)  # the metric prints its tables
    taken += seconds(lambda: scorer.evaluate(0))
    return f"{taken:.0f} s, {memory_mb('VmHWM') / 1024:.1f} GB"


def in_new_process(work: Callable, *arguments: object) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def data_rows(root: Path, phrases: Path) -> Iterator[list[str]]:
    folders = [root / str(share) for share in SHARES]
    with ProcessPoolExecutor(2) as pool:
        list(pool.map(generate, folders, [phrases] * 2, SHARES))
    for title, work in (
        ("First `prepare`, with spelling and the check of every image", prepare),
        ("Opening the prepared dataset", opening),
        ("A loader worker's own memory", workers),
        ("Text work for one training image, 143 phrases, one core", text_work),
    ):
        yield [title, *(in_new_process(work, folder) for folder in folders)]


def metric_rows() -> Iterator[list[str]]:
    for boxes in (50, 250):
        title = f"Metric at all levels: {TEST_IMAGES:,} images x {QUERIES} queries x {boxes} boxes"
        yield [title, *(in_new_process(metric, share, boxes) for share in SHARES)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--phrases", type=Path, required=True)
    parser.add_argument("--only", choices=("data", "metric"))
    args = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as root:
        os.environ["DBNET_MM_CACHE"] = root
        parts = {"data": data_rows(Path(root), args.phrases), "metric": metric_rows()}
        rows = (row for name, part in parts.items() if args.only in (None, name) for row in part)
        print_table(["Work", "A tenth", "Full size"], rows)


if __name__ == "__main__":
    main()
