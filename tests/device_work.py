"""Work that ``tests/gpu`` runs on the CPU and on a device. All results are on the CPU."""

import json
import os
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import mmengine.device.utils
import torch
from helpers import run
from short_runs import logged

from dbnet_mm import PhraseIndex, PhraseInferencer
from dbnet_mm.models import DBNetDetector
from dbnet_mm.models.postprocessing import select_by_cuts
from dbnet_mm.models.runtime import compiled, simulated
from dbnet_mm.models.runtime.jpeg import read_jpeg_on
from dbnet_mm.models.runtime.waits import host_waits
from dbnet_mm.ops.boxes import Boxes
from dbnet_mm.ops.nms import nms_per_image
from dbnet_mm.ops.tensors import to_device, to_host
from dbnet_mm.storage import published


def lack_of(name):
    """Why this process cannot use the device, if it cannot."""
    if name == "cuda":
        return None if torch.cuda.is_available() else "torch finds no GPU"
    return None if torch.__version__ >= "2.10" else "the simulated device needs torch 2.10"


def in_folder(folder, work, name, *arguments):
    """``work(device, *arguments)``, with a working folder and a cache of its own."""
    if name == simulated.NAME:
        simulated.install()
    mmengine.device.utils.DEVICE = name
    torch.backends.cudnn.allow_tf32 = False
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    with mock.patch.dict(os.environ, DBNET_MM_CACHE=str(folder / "cache")):
        return work(torch.device(name), *arguments)


def call(device, function, *arguments):
    """A function of tensors, which gives a tuple of them; and its waits."""
    arguments = [to_device(a, device) if torch.is_tensor(a) else a for a in arguments]
    with host_waits(device) as waits:
        results = function(*arguments)
    return to_host(results), waits


def suppress(boxes, usable, iou, limit):
    return nms_per_image(Boxes(boxes, usable), iou, limit)


def select(boxes, logits, cuts):
    boxes, by_cut = select_by_cuts(boxes, lambda rows: logits[:, rows], logits.shape[1], cuts)
    return [boxes, *(column for selections in by_cut for found in selections for column in found)]


def pool(extractor, rois, *maps):
    return [extractor(maps, rois)]


def break_a_rule(device, code):
    """The waits of one statement, or its error."""
    names = {"torch": torch, "x": torch.ones(2, 2).to(device), "host": torch.ones(2, 2)}
    with host_waits(device) as waits:
        try:
            exec(code, names)
        except (RuntimeError, TypeError) as error:
            return str(error)
    return len(waits)


@contextmanager
def waits_by_iteration(device):
    """Gives the waits of each iteration of mmengine's loops, its hooks included."""
    from mmengine.runner import IterBasedTrainLoop, TestLoop

    logs = {"train": [], "test": []}

    def counted(loop, log):
        run_iter = loop.run_iter

        def count(*arguments):
            with host_waits(device) as waits:
                run_iter(*arguments)
            log.append(waits)

        return mock.patch.object(loop, "run_iter", count)

    with counted(IterBasedTrainLoop, logs["train"]), counted(TestLoop, logs["test"]):
        yield logs


def train(device, default_model, *arguments):
    """The losses by step, and the waits."""
    with (
        mock.patch.object(published, "DEFAULT_CARD", default_model),
        mock.patch.dict(published.SHIPPED_CARDS, {published.DEFAULT_MODEL: default_model}),
        mock.patch.object(DBNetDetector, "init_weights"),  # it would draw on the device
        waits_by_iteration(device) as waits,
    ):
        assert run("train", *arguments, "--work-dir", "run") == 0
    return logged("loss"), waits


def measure(device, *arguments):
    """The figures, the result file, each batch's waits, and each batch's numbers of shapes."""
    shapes, encode_groups = [], DBNetDetector._encode_groups

    def note_shapes(detector, groups, given):
        shapes.append(len(groups))
        return encode_groups(detector, groups, given)

    noting = mock.patch.object(DBNetDetector, "_encode_groups", note_shapes)
    with waits_by_iteration(device) as waits, noting:
        assert run("test", *arguments, "--json", "m.json", "--results", "results") == 0
    figures, boxes = json.loads(Path("m.json").read_text()), Path("results/level_0.txt").read_text()
    return figures, boxes, waits["test"], shapes


def detect(device, model, photos, requests, precision="fp32", examples=None):
    """For each request, the detections of all photos as one batch, and its waits."""
    finder = PhraseInferencer(model, str(device), precision, 16, examples)
    outcomes = []
    for request in requests:
        finder(photos, **request)  # opens the towers and encodes the phrases
        with host_waits(device) as waits:
            results = finder(photos, **request)
        outcomes.append(([result["detections"] for result in results], waits))
    return outcomes


def index_and_search(device, model, folder):
    """The hits of three kinds of search, and the waits of indexing."""
    finder = PhraseInferencer(model, str(device), "fp32", batch_size=16)
    example = min(folder.iterdir())
    finder.encode_regions(example)
    index = PhraseIndex("index", finder)
    with host_waits(device) as waits:
        index.update(folder)
    queries = {"phrase": "a red square"}, {"like": example}, {"phrase": "a box", "not_": "a cross"}
    return [index.search(top_k=3, **query) for query in queries], waits


def decode(device, files, least_side):
    """Each file's pixels and size as the device decodes them, or None; and the waits."""
    with host_waits(device) as waits:
        photos = [read_jpeg_on(device, file, least_side) for file in files]
    return [photo and (photo.as_array(), photo.size) for photo in photos], waits


def detect_tuned(device, model, batches):
    """Each batch's detections before and after ``compile``, and how many graphs were recorded."""
    finder = PhraseInferencer(model, str(device), "fp32", batch_size=len(batches[0]))

    def find_all():
        return [[r["detections"] for r in finder(b, "a red square", top_k=3)] for b in batches]

    plain = find_all()
    # The compiler cannot see into the simulated device's tensors. It is tested on the CPU.
    compiler = torch.compile if device.type == "cuda" else lambda method, **_: method
    with (
        mock.patch.object(torch, "compile", compiler),
        mock.patch.multiple(compiled, CALLS_UNTIL_FREQUENT=1, MOST_FREQUENT_BUCKETS=2),
    ):
        finder.compile()
        tuned = find_all()
    parts = (part for module in finder.model.modules() for part in vars(module).values())
    recordings = [len(p.recordings) for p in parts if isinstance(p, compiled.CompiledTower)]
    return plain, tuned, recordings
