"""Rows that time a loaded model through ``PhraseInferencer``, from decoded photos to boxes."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
from common import seconds, side_by_side
from mmengine.logging import MMLogger
from peers import RUNTIMES, OwlViTPeer
from plain import PlainDBNet
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from dbnet_mm import PhraseInferencer
from dbnet_mm.apis.config import load_config
from dbnet_mm.models.building import build
from dbnet_mm.models.postprocessing import PAPER_NMS_IOU
from dbnet_mm.models.pretrained import OWLVIT_B32
from dbnet_mm.models.runtime.int8 import OneDnnLinear, round_weight
from dbnet_mm.models.runtime.precision import gains_from_bfloat16, uses_int8
from dbnet_mm.models.structures import Regions
from dbnet_mm.storage.export import REGIONS_FILE, export
from dbnet_mm.storage.model_folder import ModelCard, open_model, save_model
from dbnet_mm.utils.images import read_image
from dbnet_mm.utils.weights import locate

Row = list[str]
LEVEL_2_PHRASES = 775
# A shallow head starts at zero, and would give every region the same score.
RANDOM_START = {"model.text_encoder.shallow_start": False, "model.head.shallow_start": False}


@dataclass
class Setup:
    data: Path
    photos: list[Path]
    phrases: list[str]
    device: torch.device
    scratch: Path

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @cached_property
    def vgg(self) -> Path:
        """The paper's VGG-16 model, with ImageNet weights and an untrained text pathway and RPN."""
        config = load_config("dbnet_vgg16_vg", RANDOM_START).model.to_dict()
        torch.manual_seed(0)
        detector = build(config)
        MMLogger.get_current_instance().setLevel("WARNING")  # it would list every weight
        detector.init_weights()
        save_model(self.scratch / "vgg", detector, ModelCard(config, nms_iou=PAPER_NMS_IOU))
        return self.scratch / "vgg"

    @cached_property
    def peak(self) -> float:
        """Measured FLOP/s of a large matrix product, in the floats that the models use."""
        dtype = torch.bfloat16 if gains_from_bfloat16(self.device) else torch.float32
        side = 8192 if self.on_gpu else 2048
        matrix = torch.randn(side, side, device=self.device).to(dtype)
        return 2 * side**3 / min(seconds(lambda: (matrix @ matrix)[0, 0].item()) for _ in range(10))

    @cached_property
    def peak_in_8_bits(self) -> float:
        """The same for oneDNN's integer product alone, without the rounding around it."""
        side = 2048
        layer = OneDnnLinear(round_weight(torch.randn(side, side)), None)
        integers = torch.randint(0, 255, (side, side), dtype=torch.uint8)
        return 2 * side**3 / min(seconds(lambda: layer.multiply(integers)) for _ in range(10))

    def batches(self, count: int) -> list[list[np.ndarray]]:
        size = 16 if self.on_gpu else 1
        return [list(map(read_image, self.photos[i * size : (i + 1) * size])) for i in range(count)]

    def per_image(self, works: list[Callable], rounds: int) -> list[float]:
        """Median milliseconds an image of each work, all on the same photos."""
        batches = self.batches(rounds)

        def finished(work: Callable, turns: Iterator) -> None:
            work(next(turns))
            if self.on_gpu:
                torch.cuda.synchronize()

        turns = [partial(finished, work, cycle(batches)) for work in works]
        side_by_side(turns, rounds if self.on_gpu else 1)
        return [1000 * taken / len(batches[0]) for taken in side_by_side(turns, rounds)]

    def floor(self, work: Callable[[], object]) -> float:
        """Seconds that the work's arithmetic alone would take at the peak rates."""
        # Torch counts neither the CPU's attention kernel nor oneDNN's layers by itself.
        counts = {torch.ops.mkldnn._linear_pointwise: lambda x, w, *_, **__: 2 * x.numel() * w[0]}
        if in_8_bits := uses_int8("auto", self.device):
            integer = torch.ops.onednn.qconv_pointwise
            counts[integer] = lambda x, *_, out_shape, **__: 2 * x.numel() * out_shape[1]
        with (
            FlopCounterMode(display=False, custom_mapping=counts) as counter,
            torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
        ):
            work()
        total = counter.get_total_flops()
        if in_8_bits and (part := counter.get_flop_counts()["Global"].get(integer)):
            return (total - part) / self.peak + part / self.peak_in_8_bits
        return total / self.peak

    def over_floor(self, work: Callable, milliseconds: float) -> str:
        batch = self.batches(1)[0]
        floor = 1000 * self.floor(partial(work, batch)) / len(batch)
        return f"{milliseconds / floor:.2f}x its arithmetic floor"


def compared(title: str, ours: float, theirs: float, notes: str = "", unit: str = "ms") -> Row:
    shown = (f"{t:,.0f} {unit}" if t >= 100 else f"{t:.3g} {unit}" for t in (ours, theirs))
    return [title, *shown, f"{theirs / ours:.2f}x", notes]


def proposals(image: np.ndarray) -> np.ndarray:
    """500 seeded boxes, with sides from a twentieth of the image's to all of it."""
    rng, size = np.random.default_rng(0), np.array(image.shape[1::-1])
    sides = size * (np.exp(rng.uniform(-2.6, -0.4, (500, 1)) + rng.uniform(-0.4, 0.4, (500, 2))))
    corners = rng.random((500, 2)) * (size - sides)
    return np.hstack([corners, corners + sides]).astype(np.float32)


def check_vgg(setup: Setup, fast: PhraseInferencer, plain: PlainDBNet, phrases: list[str]) -> str:
    image = setup.batches(1)[0][0]
    boxes, classifiers = proposals(image), plain.classifiers(phrases)
    kept, logits = (
        plain.detect(image, boxes, classifiers, None),
        plain.logits(image, boxes, classifiers),
    )
    expected = {
        (p, *boxes[i].tolist())
        for p, rows in zip(phrases, kept, strict=True)
        for i in rows.tolist()
    }
    exact = PhraseInferencer(setup.vgg, precision="fp32")(image, phrases, 0, boxes=boxes)[0]
    found = {(d["phrase"], *d["box"]) for d in exact["detections"]}
    shared = len(found & expected) / len(found | expected)
    ours = fast.score(fast.encode_regions(image, boxes), fast.encode_phrases(phrases))[0]
    error = (ours.sigmoid() - logits.sigmoid()).abs().max().item()
    assert shared > 0.999 and error < 0.05, (shared, error)
    return f"{shared:.2%} of boxes the same in fp32; scores within {error:.3f} by default"


def vgg_graphs(setup: Setup) -> dict[str, Callable]:
    """Our own export of the model without its RPN, under each runtime."""
    stored = open_model(setup.vgg)
    stored.card.model["region_pathway"]["rpn"] = None
    detector = build(stored.config())
    detector.load_state_dict(stored.weights(), strict=False)
    save_model(setup.scratch / "given", detector, stored.card)
    export(open_model(setup.scratch / "given"), setup.scratch / "exported")
    return {
        name: load(setup.scratch / "exported" / REGIONS_FILE) for name, load in RUNTIMES.items()
    }


def vgg_rows(setup: Setup) -> Iterator[Row]:
    folder, phrases, many = setup.vgg, setup.phrases[:LEVEL_2_PHRASES], setup.phrases[:10_000]
    fast = PhraseInferencer(folder)
    encoding = seconds(lambda: fast.encode_phrases(many).biases[0].item())
    plain = PlainDBNet(open_model(folder).build(precision="fp32").to(setup.device))
    cached = plain.classifiers(phrases)

    def ours(texts: list[str], top_k: int | None, given: bool, batch: list) -> object:
        regions = fast.encode_regions(batch, list(map(proposals, batch)) if given else None)
        return fast.select(regions, fast.encode_phrases(texts), 0, top_k)

    def plainly(batch: list) -> object:
        return [plain.detect(image, proposals(image), cached, 10) for image in batch]

    def exported(graph: Callable, batch: list) -> object:
        regions = Regions.of_one(*graph(batch[0], proposals(batch[0])))
        return fast.select(regions, fast.encode_phrases(phrases), 0, 10)

    peers = {"plain PyTorch": plainly}
    if not setup.on_gpu:
        peers |= {name: partial(exported, graph) for name, graph in vgg_graphs(setup).items()}
    works = [partial(ours, phrases, *rest) for rest in ((10, True), (None, True), (10, False))]
    works += [partial(ours, texts, 10, True) for texts in (many, many[:1])]
    top, every, rpn, thousands, one, *theirs = setup.per_image([*works, *peers.values()], 3)
    checks = check_vgg(setup, fast, plain, phrases), setup.over_floor(works[0], top), ""
    for name, taken, note in zip(peers, theirs, checks, strict=False):
        title = f"VGG-16 at 600, 500 given boxes, 775 phrases, 10 boxes each, against {name}"
        yield compared(title, top, taken, note)
    yield compared("Every survivor of NMS, against 10 boxes each", every, top)
    yield compared("With our RPN, against given boxes", rpn, top)
    notes = f"{thousands / one:.2f}x the time; first encoding them takes {encoding:.3g} s"
    yield compared("10,000 known phrases against one", thousands, one, notes)


def check_owlvit(fast: PhraseInferencer, batch: list, phrases: list[str], best: Tensor) -> str:
    """``best`` (T,) is each phrase's best score under ``transformers``."""
    errors = []
    for finder in (PhraseInferencer(OWLVIT_B32, precision="fp32"), fast):
        ours = finder.score(finder.encode_regions(batch), finder.encode_phrases(phrases))[0]
        errors.append((ours.sigmoid().amax(1) - best).abs().max().item())
    assert errors[0] < 0.01 and errors[1] < 0.1, errors
    return "best scores within {:.0e} in fp32, and {:.3f} by default".format(*errors)


def owlvit_rows(setup: Setup) -> Iterator[Row]:
    fast, folder = PhraseInferencer(OWLVIT_B32), str(locate(OWLVIT_B32, ["config.json"]))
    default, exact = PhraseInferencer(), PhraseInferencer(OWLVIT_B32, precision="fp32")
    too_long = fast.model.text_encoder.unreadable(setup.phrases[:1000])
    many = [phrase for phrase in setup.phrases[:1000] if phrase not in too_long][:LEVEL_2_PHRASES]
    library, batch = OwlViTPeer(folder, setup.device, torch.float32), setup.batches(1)[0][:1]
    one, queries = many[:1], library.queries(many)

    def under(peer: OwlViTPeer, count: int, graph: Callable | None = None) -> Callable:
        own = queries[:count].to(peer.model.dtype)
        return partial(peer.detect, queries=own, threshold=fast.threshold, graph=graph)

    peers = {"`transformers`": under(library, 1)}
    if gains_from_bfloat16(setup.device):
        peers["`transformers` in bf16"] = under(OwlViTPeer(folder, setup.device, torch.bfloat16), 1)
    if not setup.on_gpu:
        path = library.export(setup.scratch / "owlvit.onnx", batch[0], queries[:1])
        peers |= {name: under(library, 1, load(path)) for name, load in RUNTIMES.items()}
    works = [partial(finder, texts=one) for finder in (fast, exact, default)]
    works += [partial(fast, texts=many), under(library, len(many)), *peers.values()]
    ours, in_fp32, both, ours_many, theirs_many, *theirs = setup.per_image(works, 9)

    for name, taken in zip(peers, theirs, strict=True):
        notes = setup.over_floor(works[0], ours) if name == "`transformers`" else ""
        yield compared(f"OWL-ViT, one phrase, against {name}", ours, taken, notes)
    yield compared("The same with `--fp32`, against `transformers`", in_fp32, theirs[0])
    best = library.outputs(batch, queries).logits[0].sigmoid().amax(0)
    title = f"OWL-ViT, {len(many)} phrases, against `transformers`"
    yield compared(title, ours_many, theirs_many, check_owlvit(fast, batch, many, best))
    title = "The default model, one phrase, against `transformers`' OWL-ViT alone"
    yield compared(title, both, theirs[0], setup.over_floor(works[2], both))


_ENCODE_AGAIN = """
import sys, time
from dbnet_mm import PhraseInferencer
phrases, start = sys.stdin.read().splitlines(), time.perf_counter()
PhraseInferencer().encode_phrases(phrases)
print(time.perf_counter() - start)
"""


def phrase_rows(setup: Setup) -> Iterator[Row]:
    finder, phrases = PhraseInferencer(), setup.phrases[-1000:]
    taken = seconds(lambda: finder.encode_phrases(phrases).biases[0].item())
    finder.model.text_encoder.store, sample = None, phrases[::40]
    finder.model.phrase_cache.clear()
    floor = setup.floor(partial(finder.encode_phrases, sample)) * len(phrases) / len(sample)
    title = "1,000 new phrases, default model, loading included, against their arithmetic floor"
    yield compared(title, taken, floor, f"{taken / floor:.2f}x the floor", "s")
    again = subprocess.check_output(
        [sys.executable, "-c", _ENCODE_AGAIN], input="\n".join(phrases), text=True
    )
    yield ["The same in the next process, after its imports", f"{float(again):.2f} s", "", "", ""]
