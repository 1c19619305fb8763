"""The same models under ``transformers``, ONNX Runtime and OpenVINO, each with its text cached.

Every peer has its default settings, unless it is given a dtype.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Graph = Callable[..., list[Tensor]]  # from an ONNX file's inputs, as arrays, to its outputs


def onnx_runtime(path: Path) -> Graph:
    from onnxruntime import InferenceSession

    session = InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [argument.name for argument in session.get_inputs()]

    def run(*inputs: np.ndarray) -> list[Tensor]:
        return list(map(torch.from_numpy, session.run(None, dict(zip(names, inputs, strict=True)))))

    return run


def openvino(path: Path) -> Graph:
    from openvino import Core

    request = Core().compile_model(path, "CPU").create_infer_request()
    return lambda *inputs: list(map(torch.from_numpy, request.infer(list(inputs)).to_tuple()))


RUNTIMES = {"ONNX Runtime": onnx_runtime, "OpenVINO": openvino}


class _Scorer(nn.Module):
    """The library's model, from pixels and encoded phrases (T, E) to logits and boxes."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
        grid = self.model.image_embedder(pixels)[0]
        tokens = grid.flatten(1, 2)
        logits = self.model.class_predictor(tokens, queries.expand(len(pixels), -1, -1))[0]
        return logits, self.model.box_predictor(tokens, grid)


class OwlViTPeer:
    """``transformers``' processor and post-processing, around its model or a graph of it."""

    def __init__(self, folder: str, device: torch.device, dtype: torch.dtype) -> None:
        from transformers import OwlViTForObjectDetection, OwlViTProcessor

        self.processor = OwlViTProcessor.from_pretrained(folder)
        self.model = OwlViTForObjectDetection.from_pretrained(folder, dtype=dtype).to(device)
        self.scorer = _Scorer(self.model).eval()

    @torch.no_grad()
    def queries(self, phrases: Sequence[str]) -> Tensor:
        tokens = self.processor(text=[list(phrases)], return_tensors="pt").to(self.model.device)
        return self.model.owlvit.get_text_features(**tokens).pooler_output

    def pixels(self, images: list[np.ndarray]) -> Tensor:
        pixels = self.processor(images=images, return_tensors="pt").pixel_values
        return pixels.to(self.model.device, self.model.dtype)

    def export(self, path: Path, image: np.ndarray, queries: Tensor) -> Path:
        """Every shape is fixed, which is the runtimes' best case."""
        inputs = self.pixels([image]), queries
        torch.onnx.export(self.scorer, inputs, dynamo=True, verbose=False).save(path)
        return path

    @torch.no_grad()
    def outputs(self, images: list[np.ndarray], queries: Tensor, graph: Graph | None = None) -> Any:
        inputs = self.pixels(images), queries
        logits, boxes = graph(*(x.numpy() for x in inputs)) if graph else self.scorer(*inputs)
        return SimpleNamespace(logits=logits, pred_boxes=boxes)

    def detect(
        self,
        images: list[np.ndarray],
        queries: Tensor,
        threshold: float,
        graph: Graph | None = None,
    ) -> list[dict]:
        sizes = [image.shape[:2] for image in images]
        outputs = self.outputs(images, queries, graph)
        return self.processor.post_process_grounded_object_detection(outputs, threshold, sizes)
