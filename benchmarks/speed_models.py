"""Rows that time a loaded model through ``PhraseInferencer``, from decoded photos to boxes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
from common import seconds, side_by_side
from plain import PlainDBNet, TransformersOwlViT
from torch.utils.flop_counter import FlopCounterMode

from dbnet_mm import PhraseInferencer
from dbnet_mm.apis.config import load_config
from dbnet_mm.models.building import build
from dbnet_mm.models.pretrained import OWLVIT_B32
from dbnet_mm.models.runtime.precision import gains_from_bfloat16
from dbnet_mm.storage.model_folder import ModelCard, open_model, save_model
from dbnet_mm.utils.images import read_image
from dbnet_mm.utils.weights import locate

Row = list[str]
LEVEL_2_PHRASES = 775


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
        untrained = {"model.text_encoder.init_std": None, "model.head.init_std": None}
        config = load_config("dbnet_vgg16_vg", untrained).model.to_dict()
        torch.manual_seed(0)
        detector = build(config)
        detector.init_weights()
        save_model(self.scratch / "vgg", detector, ModelCard(config))
        return self.scratch / "vgg"

    @cached_property
    def peak(self) -> float:
        """Measured FLOP/s of a large matrix product, in the precision that the models use."""
        dtype = torch.bfloat16 if gains_from_bfloat16(self.device) else torch.float32
        side = 8192 if self.on_gpu else 2048
        matrix = torch.randn(side, side, device=self.device).to(dtype)
        return 2 * side**3 / min(seconds(lambda: (matrix @ matrix)[0, 0].item()) for _ in range(10))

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

    def floor(self, work: Callable) -> str:
        """How the work's time compares with its arithmetic alone at the peak rate."""
        batch = self.batches(1)[0]
        # Torch counts neither the CPU's attention kernel nor oneDNN's linear layers by itself.
        linear = {torch.ops.mkldnn._linear_pointwise: lambda x, w, *_, **__: 2 * x.numel() * w[0]}
        with (
            FlopCounterMode(display=False, custom_mapping=linear) as counter,
            torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
        ):
            work(batch)
        floor = counter.get_total_flops() / self.peak
        return f"{side_by_side([partial(work, batch)], 3)[0] / floor:.1f}x its arithmetic floor"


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


def vgg_rows(setup: Setup) -> Iterator[Row]:
    folder, phrases, many = setup.vgg, setup.phrases[:LEVEL_2_PHRASES], setup.phrases[:10_000]
    fast = PhraseInferencer(folder)
    encoding = seconds(lambda: fast.encode_phrases(many).biases[0].item())
    plain = PlainDBNet(open_model(folder).build(precision="fp32").to(setup.device))
    cached = plain.classifiers(phrases)

    def ours(texts: list[str], top_k: int | None, given: bool, batch: list) -> object:
        regions = fast.encode_regions(batch, list(map(proposals, batch)) if given else None)
        return fast.select(regions, fast.encode_phrases(texts), 0, top_k)

    def theirs(top_k: int | None, is_cached: bool, batch: list) -> object:
        return [
            plain.detect(
                image, proposals(image), cached if is_cached else plain.classifiers(phrases), top_k
            )
            for image in batch
        ]

    works = [partial(ours, phrases, *rest) for rest in ((10, True), (None, True), (10, False))]
    works += [partial(ours, texts, 10, True) for texts in (many, many[:1])]
    works += [partial(theirs, 10, False), partial(theirs, None, True)]
    top, every, rpn, thousands, one, uncached, with_cache = setup.per_image(works, 5)
    title = "VGG-16 at 600, 500 given boxes, 775 phrases"
    yield compared(f"{title}, 10 boxes each, against plain", top, uncached, setup.floor(works[0]))
    yield compared(
        "The same, every survivor", every, uncached, check_vgg(setup, fast, plain, phrases)
    )
    yield compared("The same, against plain with cached text", every, with_cache)
    yield compared("With our RPN, against given boxes", rpn, top)
    notes = f"{thousands / one:.2f}x the time; first encoding them takes {encoding:.3g} s"
    yield compared("10,000 known phrases against one", thousands, one, notes)


def check_owlvit(setup: Setup, fast: PhraseInferencer, folder: str, phrases: list[str]) -> str:
    batch = setup.batches(1)[0][:1]
    theirs = TransformersOwlViT(folder, setup.device, torch.float32).outputs(batch, phrases)
    best = theirs.logits[0].sigmoid().amax(0)
    errors = []
    for finder in (PhraseInferencer(OWLVIT_B32, precision="fp32"), fast):
        ours = finder.score(finder.encode_regions(batch), finder.encode_phrases(phrases))[0]
        errors.append((ours.sigmoid().amax(1) - best).abs().max().item())
    assert errors[0] < 0.01 and errors[1] < 0.05, errors
    return "best scores within {:.0e} in fp32, and {:.3f} by default".format(*errors)


def owlvit_rows(setup: Setup) -> Iterator[Row]:
    fast, folder = PhraseInferencer(OWLVIT_B32), str(locate(OWLVIT_B32, ["config.json"]))
    default = PhraseInferencer()
    too_long = fast.model.text_encoder.unreadable(setup.phrases[:1000])
    phrases = [phrase for phrase in setup.phrases[:1000] if phrase not in too_long]
    kinds = {"default": torch.float32, "bf16": torch.bfloat16}
    peers = {name: TransformersOwlViT(folder, setup.device, dtype) for name, dtype in kinds.items()}
    for texts in (phrases[:LEVEL_2_PHRASES], phrases[:1]):
        works: list[Callable] = [partial(fast, texts=texts)]
        works += [
            partial(p.detect, phrases=texts, threshold=fast.threshold) for p in peers.values()
        ]
        works.append(partial(default, texts=texts))
        ours, *theirs, both = setup.per_image(works, 5 if len(texts) > 1 else 11)
        notes = setup.floor(works[0]), check_owlvit(setup, fast, folder, texts)
        count = f"{len(texts)} phrases" if len(texts) > 1 else "one phrase"
        for name, taken, note in zip(peers, theirs, notes, strict=True):
            yield compared(f"OWL-ViT, {count}, against `transformers` ({name})", ours, taken, note)
        yield compared(f"The default model, {count}, against OWL-ViT alone", both, ours)
