"""Writing the first two steps as ONNX, so that phrases stay free text without PyTorch."""

import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from onnxscript import opset18
from torch import Tensor, nn
from torch.export import Dim

from dbnet_mm.models import CharCNN, DBNetDetector
from dbnet_mm.ops.boxes import Boxes, clip_boxes
from dbnet_mm.storage.model_folder import StoredModel
from dbnet_mm.utils.files import atomic_folder, write_json
from dbnet_mm.utils.outputs import require_new_folder

FORMAT_VERSION = 1
_OPSET = 18  # the first whose Resize can antialias


class _RegionEncoder(nn.Module):
    def __init__(self, detector: DBNetDetector) -> None:
        super().__init__()
        self.preprocessing, self.pathway = detector.preprocessing, detector.region_pathway

    def forward(self, image: Tensor, boxes: Tensor | None = None) -> tuple[Tensor, Tensor]:
        batch = self.preprocessing([image.permute(2, 0, 1)])
        if boxes is not None:
            given = Boxes(boxes * batch.scales, torch.ones_like(boxes[None, :, 0]).bool())
            return boxes.clone(), self.pathway(batch, given).features[0]
        regions = self.pathway(batch)
        return (clip_boxes(regions.boxes, batch.sizes) / batch.scales)[0], regions.features[0]


class _PhraseEncoder(nn.Module):
    def __init__(self, detector: DBNetDetector) -> None:
        super().__init__()
        self.encoder, self.head = detector.text_encoder, detector.head

    def forward(self, tokens: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.head(self.encoder(tokens)))


def _max_roi_pool(features: Any, rois: Any, scale: float, height: int, width: int) -> Any:
    """onnxscript's own translation of torchvision's ``roi_pool`` has another signature."""
    pooled = opset18.MaxRoiPool(features, rois, pooled_shape=[height, width], spatial_scale=scale)
    return pooled, opset18.Identity(pooled)  # in place of the indices, which nothing reads


def _write(
    module: nn.Module, inputs: dict[str, tuple[Tensor, dict]], outputs: list[str], path: Path
) -> None:
    """``inputs`` maps each name to an example and its variable axes."""
    examples, axes = zip(*inputs.values(), strict=True)
    # The exporter's notices are about its own internals.
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program: Any = torch.onnx.export(
                module.eval(),
                examples,
                input_names=list(inputs),
                output_names=outputs,
                dynamic_shapes=axes,
                opset_version=_OPSET,
                custom_translation_table={torch.ops.torchvision.roi_pool.default: _max_roi_pool},
                dynamo=True,
                verbose=False,
            )
    finally:
        logging.disable(logging.NOTSET)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.save(path)


@torch.no_grad()
def export(stored: StoredModel, folder: Path) -> None:
    """Write ``regions.onnx``, ``phrases.onnx``, ``export.json`` and any tokenizer, in float32."""
    require_new_folder(folder)
    detector = stored.build(precision="fp32").for_inference()
    encoder: Any = detector.text_encoder
    free = Dim.DYNAMIC
    region_inputs = {"image": (torch.zeros(375, 500, 3, dtype=torch.uint8), {0: free, 1: free})}
    if needs_boxes := getattr(detector.region_pathway, "rpn", True) is None:
        boxes = torch.tensor([[0.0, 0, 99, 99]]).repeat(7, 1)
        region_inputs["given_boxes"] = boxes, {0: free}
    tokens = encoder.tokenize(["a dog", "a ball", "two"])
    is_characters = isinstance(encoder, CharCNN)
    token_axes = {0: free} if is_characters else {0: free, 1: Dim.AUTO}

    with atomic_folder(folder) as draft:
        _write(
            _RegionEncoder(detector), region_inputs, ["boxes", "features"], draft / "regions.onnx"
        )
        phrase_inputs = {"tokens": (tokens, token_axes)}
        _write(
            _PhraseEncoder(detector), phrase_inputs, ["weights", "biases"], draft / "phrases.onnx"
        )
        if tokenizer := encoder.files().get("tokenizer.json"):
            (draft / "tokenizer.json").write_bytes(tokenizer)
        settings = {
            "format_version": FORMAT_VERSION,
            "tokens": "characters"
            if is_characters
            else "tokenizer.json"
            if tokenizer
            else "custom",
            "length": getattr(encoder, "length", None),
            "needs_boxes": needs_boxes,
            "nms_iou": detector.test_cfg["nms_iou"],
            "threshold": stored.card.threshold,
        }
        write_json(draft / "export.json", settings)
