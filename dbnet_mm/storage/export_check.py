"""Comparing exported graphs with their model, on inputs of other sizes than the exporter saw."""

from pathlib import Path

import torch
from onnxruntime import InferenceSession, SessionOptions
from torch import Tensor
from torch.nn import functional as F

from dbnet_mm.models import DBNetDetector

_IMAGE_SHAPES = ((431, 283), (820, 1210))  # a portrait to enlarge and a landscape to shrink
_PHRASE_LISTS = (["cat"], ["a red car on the left", "sky", "two dogs", "a man", "the old oak"])
TOLERANCE, INT8_TOLERANCE = 5e-3, 0.1  # of the largest value
# Rounding can decide a near tie in an RPN's NMS, or a cell of the paper's pooling, the other way.
_LEAST_SHARE = 0.9


class _Graph:
    """An ONNX file as a function of tensors."""

    def __init__(self, path: Path) -> None:
        options = SessionOptions()
        options.log_severity_level = 4  # errors are raised, and need not be printed too
        self._session = InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        names = [argument.name for argument in self._session.get_inputs()]
        arrays = {name: value.numpy() for name, value in zip(names, inputs, strict=True)}
        return list(map(torch.from_numpy, self._session.run(None, arrays)))


def _blotches(height: int, width: int) -> Tensor:
    """A (H, W, 3) picture with structure, so that regions differ from each other."""
    colours = torch.rand(1, 3, 9, 11, generator=torch.Generator().manual_seed(0))
    pixels = F.interpolate(colours, (height, width), mode="bicubic")[0].clamp(0, 1)
    return (pixels * 255).byte().permute(1, 2, 0).contiguous()


def _close_rows(expected: Tensor, found: Tensor, tolerance: float) -> Tensor:
    """(N, M): which of ``expected`` (N, C) equal which of ``found`` (M, C), up to rounding."""
    return torch.cdist(expected, found, p=torch.inf) <= tolerance * expected.abs().max()


def _region_fault(
    detector: DBNetDetector, graph: _Graph, height: int, width: int, tolerance: float
) -> str | None:
    image, given = _blotches(height, width), []
    if detector.region_pathway.needs_boxes:
        fractions = torch.tensor([[0.1, 0.2, 0.9, 0.7], [0.5, 0.4, 0.7, 1], [0, 0, 0.3, 0.3]])
        given = [fractions * torch.tensor([width, height, width, height])]
    expected = detector.encode_regions([image.permute(2, 0, 1)], given or None)
    boxes, features = graph(image, *given)
    own_boxes, own_features = expected.boxes[expected.valid], expected.features[expected.valid]
    same = _close_rows(own_boxes, boxes, tolerance) & _close_rows(own_features, features, tolerance)
    share = min(same.any(1).float().mean(), same.any(0).float().mean())
    if share >= _LEAST_SHARE:
        return None
    return f"on a {width}x{height} image, only {share:.0%} of the regions are the same"


def _phrase_fault(
    detector: DBNetDetector, graph: _Graph, phrases: list[str], tolerance: float
) -> str | None:
    expected = torch.column_stack(detector.encode_phrases(phrases))
    found = torch.column_stack(graph(detector.text_encoder.tokenize(phrases)))
    if found.shape == expected.shape and _close_rows(expected, found, tolerance).diagonal().all():
        return None
    return f"the classifiers of {phrases} are not the same"


@torch.no_grad()
def find_disagreement(
    detector: DBNetDetector, regions: Path, phrases: Path, tolerance: float = TOLERANCE
) -> str | None:
    """How the graphs in the files ``regions`` and ``phrases`` differ from the model, if they do."""
    try:
        graph = _Graph(regions)
        faults = [_region_fault(detector, graph, *shape, tolerance) for shape in _IMAGE_SHAPES]
        graph = _Graph(phrases)
        lists = [*_PHRASE_LISTS, *([detector.taught.names[:8]] if detector.taught else [])]
        faults += [_phrase_fault(detector, graph, texts, tolerance) for texts in lists]
    except Exception as error:  # ONNX Runtime's errors have no base class of their own
        return f"it does not run ({str(error).strip().splitlines()[0]})"
    return next(filter(None, faults), None)
