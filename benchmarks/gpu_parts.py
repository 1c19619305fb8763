"""The parts of ``gpu_check.py``. Each runs in an empty folder, and writes its cells as it goes."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import gpu_inputs
import numpy as np
import torch
from common import side_by_side
from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from peers import OwlViTPeer
from plain import PlainDBNet
from speed_models import LEVEL_2_PHRASES, RANDOM_START, proposals

from dbnet_mm import PhraseInferencer
from dbnet_mm.apis.config import load_config
from dbnet_mm.apis.data_options import DataOptions
from dbnet_mm.apis.demo import demo
from dbnet_mm.apis.testing import run_test
from dbnet_mm.apis.training import train
from dbnet_mm.evaluation.tables import headline
from dbnet_mm.models.building import build
from dbnet_mm.models.postprocessing import PAPER_NMS_IOU
from dbnet_mm.models.runtime import compiled
from dbnet_mm.storage.model_folder import ModelCard, open_model, save_model
from dbnet_mm.utils.images import read_image

DEFAULT, TUNED, BASELINE = range(3)  # the columns
IS_REHEARSAL = not torch.cuda.is_available()
DEVICE = torch.device("cpu" if IS_REHEARSAL else "cuda")
BATCH = 2 if IS_REHEARSAL else 16
PHRASES = 20 if IS_REHEARSAL else LEVEL_2_PHRASES
TOLERANCES = {"fp32": 1e-3, "auto": 0.05}

_PATHWAY = "model.region_pathway"
RANDOM_VGG = RANDOM_START | {f"{_PATHWAY}.backbone.pretrained": None}
if IS_REHEARSAL:
    RANDOM_VGG |= {
        "model.preprocessing.short_side": 64,
        f"{_PATHWAY}.backbone.channels": [8] * 5,
        f"{_PATHWAY}.backbone.depths": [1] * 5,
        f"{_PATHWAY}.backbone.out_channels": 16,
        f"{_PATHWAY}.rpn.channels": 8,
        "model.text_encoder.channels": [8] * 6,
        "model.text_encoder.out_channels": 16,
        "model.head.hidden_channels": [16],
    }


def report(row: str, column: int, text: str, is_good: bool = True) -> None:
    with Path("cells.jsonl").open("a") as cells:
        print(json.dumps([row, column, text, is_good]), file=cells)


def tests() -> None:
    """Those for the real GPU or, in a rehearsal, for the simulated one."""
    chosen = "-k", "not [cuda" if IS_REHEARSAL else "[cuda"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/gpu", *chosen]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    print(done.stdout, done.stderr)
    summary = done.stdout.splitlines()[-1].partition(" in ")[0].split(", ")
    counts = [count for count in summary if "deselected" not in count and "warning" not in count]
    report("tests", DEFAULT, ", ".join(counts), not done.returncode and "passed" in counts[0])
    sys.exit(done.returncode)


def short_training() -> None:
    scores = demo(Path("demo"), {"train_cfg.max_iters": 10} if IS_REHEARSAL else {})
    recall = headline(scores)["recall@0.5"]
    report("demo", DEFAULT, f"{recall:.1%}", IS_REHEARSAL or recall >= 0.95)


def report_time(row: str, column: int, work: Callable[[], object], images: int) -> None:
    """The median time an image, once any CUDA graph has been recorded."""

    def finished() -> None:
        work()
        torch.get_device_module(DEVICE).synchronize()

    is_recorded = column == TUNED and not IS_REHEARSAL
    side_by_side([finished], compiled.CALLS_UNTIL_FREQUENT + 2 if is_recorded else 2)
    [taken] = side_by_side([finished], 3 if column == BASELINE or IS_REHEARSAL else 15)
    report(row, column, f"{1000 * taken / images:.3g} ms")


def check_scores(
    row: str, model: Any, images: list[np.ndarray], phrases: list[str], boxes: Any = None
) -> list[PhraseInferencer]:
    """Compare each phrase's best score with the CPU's. Gives the default and the tuned finder."""

    def best_scores(finder: PhraseInferencer) -> torch.Tensor:
        regions = finder.encode_regions(images, boxes)
        return finder.score(regions, finder.encode_phrases(phrases)).amax(2).sigmoid().cpu()

    expected = best_scores(PhraseInferencer(model, "cpu", "fp32"))
    for precision, tolerance in TOLERANCES.items():
        finders = [PhraseInferencer(model, None, precision, BATCH) for _ in range(2)]
        finders[TUNED].compile()
        for column, finder in enumerate(finders):
            error = (best_scores(finder) - expected).abs().max().item()
            report(f"{row}_{precision}", column, f"{error:.1g}", error <= tolerance)
    torch.backends.cudnn.allow_tf32 = True  # torch's default, which float32 has turned off
    return finders


@HOOKS.register_module()
class ClockHook(Hook):
    """Reports a loop's images a second, from the median of its runs of ten batches.

    That counts data loading and the metric's matching, but neither start-up nor compiling.
    """

    def __init__(self, row: str, column: int) -> None:
        self.row, self.column = row, column
        self.times: list[float] = []
        self.batch = 0

    def _after_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, **_: Any) -> None:
        self.times.append(time.perf_counter())
        self.batch = max(self.batch, len(data_batch["inputs"]))

    def after_run(self, runner: Any) -> None:
        run = 1 if IS_REHEARSAL else 10
        rate = run * self.batch / np.median(np.diff(self.times[::run]))
        report(self.row, self.column, f"{rate:.0f}")


def vgg_config(row: str, column: int, settings: dict[str, Any]) -> Any:
    hooks = [{"type": "ClockHook", "row": row, "column": column}]
    hooks += [{"type": "CompileHook"}] * (column == TUNED)
    own = {"work_dir": f"{row}_{column}", "custom_hooks": hooks}
    return load_config("dbnet_vgg16_vg", RANDOM_VGG | own | settings)


def time_commands(model: Path) -> None:
    data = gpu_inputs.write_genome(Path("test"), 24 if IS_REHEARSAL else 800, "test")
    torch.compiler.reset()  # torch allows a function eight graphs, for all models together
    for column in (DEFAULT, TUNED):
        run_test(vgg_config("test", column, {}), model, DataOptions(str(data), spelling=False))

    data = gpu_inputs.write_genome(Path("train"), 8 if IS_REHEARSAL else 800, "train")
    settings = {"train_cfg.max_iters": 3 if IS_REHEARSAL else 61}
    settings |= {"train_dataloader.batch_size": BATCH, "default_hooks.schedule.phases": []}
    settings |= {"default_hooks.checkpoint": None}
    parts = vgg_config("train", DEFAULT, {}).optim_wrapper.optimizer
    settings |= {f"optim_wrapper.optimizer.{part}.lr": 1e-7 for part in parts}  # stays finite
    plain = {f"optim_wrapper.optimizer.{part}.fused": None for part in parts}
    for column in (DEFAULT, BASELINE, TUNED):
        own = plain | {"model.precision": "fp32"} if column == BASELINE else {}
        train(vgg_config("train", column, settings | own), DataOptions(str(data), spelling=False))


def vgg() -> None:
    config, model = load_config("dbnet_vgg16_vg", RANDOM_VGG).model.to_dict(), Path("vgg")
    torch.manual_seed(0)
    detector = build(config)
    detector.init_weights()
    save_model(model, detector, ModelCard(config, nms_iou=PAPER_NMS_IOU))
    phrases = gpu_inputs.descriptions(PHRASES)
    four = list(map(read_image, gpu_inputs.write_photos(Path("photos"), 4)))  # all 800 x 600
    images, boxes = (four * BATCH)[:BATCH], [proposals(four[0])] * BATCH

    def ours(finder: PhraseInferencer) -> None:
        finder.select(finder.encode_regions(images, boxes), finder.encode_phrases(phrases), 0, 10)

    for column, finder in enumerate(check_scores("vgg", model, four[:2], phrases[:20], boxes[:2])):
        report_time("vgg", column, partial(ours, finder), BATCH)
    plain = PlainDBNet(open_model(model).build(precision="fp32").to(DEVICE))
    cached = plain.classifiers(phrases)
    report_time("vgg", BASELINE, partial(plain.detect, images[0], boxes[0], cached, 10), 1)
    time_commands(model)


def files_a_second(finder: PhraseInferencer, files: Sequence[Path]) -> float:
    [taken] = side_by_side([partial(finder, files, "a cat", top_k=10)], 3)
    return len(files) / taken


def owlvit() -> None:
    model = gpu_inputs.write_owlvit(Path("owlvit"), IS_REHEARSAL)
    files = gpu_inputs.write_photos(Path("photos"), BATCH * (2 if IS_REHEARSAL else 20))
    images, phrases = list(map(read_image, files[:BATCH])), gpu_inputs.short_phrases(PHRASES)
    finders = check_scores("owl", model, images[:2], phrases[:20])
    peer = OwlViTPeer(model, DEVICE, torch.bfloat16)

    def ours(finder: PhraseInferencer, texts: list[str]) -> None:
        finder.select(finder.encode_regions(images), finder.encode_phrases(texts), 0, 10)

    for row, texts in (("owl_1", phrases[:1]), ("owl_775", phrases)):
        for column, finder in enumerate(finders):
            report_time(row, column, partial(ours, finder, texts), BATCH)
        report_time(row, BASELINE, partial(peer.detect, images, peer.queries(texts), 0.5), BATCH)
    for column, finder in enumerate(finders):
        report("detect", column, f"{files_a_second(finder, files):.0f}")


PARTS = {"tests": tests, "demo": short_training, "vgg": vgg, "owlvit": owlvit}

if __name__ == "__main__":
    compiled.BACKEND = sys.argv[2]
    PARTS[sys.argv[1]]()
