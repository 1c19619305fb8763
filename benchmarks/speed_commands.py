"""Rows that time whole commands, from files on disk."""

import itertools
import json
import random
import statistics
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from common import seconds, side_by_side
from PIL import Image
from plain import MINIMAL_SCRIPT
from speed_models import Row, Setup, compared

from dbnet_mm import PhraseInferencer
from dbnet_mm.apis.config import load_config
from dbnet_mm.models.pretrained import OWLVIT_B32
from dbnet_mm.utils.images import read_image
from dbnet_mm.utils.weights import locate

OWN_PHRASES = 43


def command(setup: Setup, *arguments: object) -> None:
    words = [sys.executable, *map(str, arguments)]
    done = subprocess.run(words, capture_output=True, text=True, cwd=setup.scratch)
    if done.returncode:
        raise RuntimeError(done.stderr)


def dbnet_mm(setup: Setup, *arguments: object) -> None:
    command(setup, "-m", "dbnet_mm", *arguments)


def link_photos(setup: Setup, folder: Path, count: int) -> list[Path]:
    folder.mkdir(parents=True)
    paths = [folder / f"{number}.jpg" for number in range(count)]
    for path, photo in zip(paths, itertools.cycle(setup.photos), strict=False):
        path.symlink_to(photo)
    return paths


def write_dataset(setup: Setup, name: str, count: int) -> Path:
    """The photos, repeated, with Visual Genome's 43 phrases each of which 35 are new."""
    rng, folder = random.Random(0), setup.scratch / name
    real = setup.phrases
    pool = [
        real[i % len(real)] + f" {i // len(real)}" * (i >= len(real)) for i in range(35 * count + 8)
    ]
    entries = []
    for number, path in enumerate(link_photos(setup, folder / "images", count)):
        width, height = Image.open(path).size
        regions = []
        for phrase in pool[35 * number : 35 * number + OWN_PHRASES]:
            w, h = rng.randint(20, width // 2), rng.randint(20, height // 2)
            box = {
                "x": rng.randint(0, width - w),
                "y": rng.randint(0, height - h),
                "width": w,
                "height": h,
            }
            regions.append(box | {"phrase": phrase})
        entries.append({"id": number, "regions": regions})
    (folder / "region_descriptions.json").write_text(json.dumps(entries))
    (folder / "splits.json").write_text(json.dumps({name: list(range(count))}))
    dbnet_mm(setup, "prepare", folder)
    return folder


def test_rows(setup: Setup) -> Iterator[Row]:
    count = 5000 if setup.on_gpu else 16
    data = write_dataset(setup, "test", count)
    flags = "dbnet_vgg16_vg", setup.vgg, "--data", data, "--no-spelling", "--json", "test.json"
    taken = seconds(lambda: dbnet_mm(setup, "test", *flags))
    queries = json.loads((setup.scratch / "test.json").read_text())["detection"]["level_2"][
        "num_queries"
    ]
    title = f"`test`, VGG-16 with RPN: {count:,} JPEGs, {queries / count:.0f} queries each"
    yield [title, f"{count / taken:.3g} images/s", "", "", f"whole process, {taken:.0f} s"]


def step_time(setup: Setup, data: Path, batch: int, plain: bool) -> float:
    """Median milliseconds an image in phase 2, as the log has it: data loading is included."""
    steps, folder = 60 if setup.on_gpu else 7, setup.scratch / f"train_{batch}_{plain}"
    options = [f"train_cfg.max_iters={steps}", f"train_dataloader.batch_size={batch}"]
    options += ["default_hooks.schedule.phases=[]", "default_hooks.logger.interval=1"]
    options += [
        "log_processor.window_size=1",
        "default_hooks.checkpoint=None",
    ]
    if plain:
        options += ["model.precision=fp32"]
        parts = load_config("dbnet_vgg16_vg").optim_wrapper.optimizer
        options += [f"optim_wrapper.optimizer.{part}.fused=None" for part in parts]
    flags = "--data", data, "--no-spelling", "--work-dir", folder, "--cfg-options", *options
    dbnet_mm(setup, "train", "dbnet_vgg16_vg", *flags)
    log = next(folder.glob("*/vis_data/scalars.json")).read_text().splitlines()
    return 1000 * statistics.median(json.loads(line)["time"] for line in log[steps // 3 :]) / batch


def train_rows(setup: Setup) -> Iterator[Row]:
    data = write_dataset(setup, "train", 200)
    for batch in (2, 16) if setup.on_gpu else (2,):
        ours, theirs = (step_time(setup, data, batch, plain) for plain in (False, True))
        title = f"`train`, VGG-16 in phase 2, batch {batch}, against fp32 with unfused optimizers"
        yield compared(title, ours, theirs, f"an image; {1000 / ours:.3g} images/s")


def detect_rows(setup: Setup) -> Iterator[Row]:
    folder = locate(OWLVIT_B32, ["config.json"])
    detect = partial(dbnet_mm, setup, "detect", "--model", OWLVIT_B32)
    one = partial(detect, setup.photos[0], "--text", "a dog")
    script = partial(command, setup, "-c", MINIMAL_SCRIPT, folder, setup.photos[0])
    numbers = itertools.count()

    def new_phrase(*model: str) -> None:
        dbnet_mm(setup, "detect", *model, setup.photos[0], "--text", f"a dog {next(numbers)}")

    default = partial(dbnet_mm, setup, "detect", setup.photos[0], "--text", "a dog")
    first, exact = seconds(one), seconds(partial(one, "--fp32"))
    default()
    works = {
        "OWL-ViT, a phrase asked before": one,
        "OWL-ViT, a new phrase": partial(new_phrase, "--model", OWLVIT_B32),
        "the default model, a phrase asked before": default,
        "the default model, a new phrase": new_phrase,
    }
    theirs, *ours = side_by_side([script, *works.values()], 3)
    for name, taken in zip(works, ours, strict=True):
        title = f"`detect`, one photo, whole process: {name}, against an OWL-ViT script"
        yield compared(title, taken, theirs, unit="s")
    yield compared("OWL-ViT with empty caches, against `--fp32`", first, exact, unit="s")

    start_up, count = ours[0], 1000 if setup.on_gpu else 30
    photos = link_photos(setup, setup.scratch / "folder", count)
    whole = seconds(lambda: detect(photos[0].parent, "--text", "a dog"))
    finder = PhraseInferencer(OWLVIT_B32)
    decoded = list(map(read_image, photos[: count // 3]))
    finder(decoded[: finder.batch_size], "a dog")
    model = seconds(lambda: finder(decoded, "a dog")) / len(decoded)
    steady = (whole - start_up) / (count - 1)
    title = f"`detect`, {count:,} JPEGs, against the model on decoded photos"
    yield compared(title, 1000 * steady, 1000 * model, f"{1 / steady:.3g} images/s after start-up")
    yield [
        "`dbnet-mm --help`",
        f"{side_by_side([partial(dbnet_mm, setup, '--help')], 5)[0]:.2f} s",
        "",
        "",
        "",
    ]
