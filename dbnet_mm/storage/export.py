"""Writing the first two steps as ONNX, so that phrases stay free text without PyTorch."""

import copy
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from onnxscript import ir, opset18
from torch import Tensor, nn
from torch.export import Dim

from dbnet_mm.models import (
    CharCNN,
    ComposedTextEncoder,
    ConvRegionPathway,
    DBNetDetector,
    PaddedSquarePreprocessor,
    TextEncoder,
)
from dbnet_mm.models.pretrained import towers_in
from dbnet_mm.models.regions.roi_extractors import exportable
from dbnet_mm.models.structures import ImageBatch
from dbnet_mm.ops.boxes import Boxes
from dbnet_mm.storage.export_check import INT8_TOLERANCE, TOLERANCE, find_disagreement
from dbnet_mm.storage.export_int8 import round_towers
from dbnet_mm.storage.model_folder import StoredModel
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import atomic_folder, write_json
from dbnet_mm.utils.outputs import require_new_folder

FORMAT_VERSION = 1
REGIONS_FILE, PHRASES_FILE, TOKENIZER_FILE = "regions.onnx", "phrases.onnx", "tokenizer.json"
_OPSET = 18  # the first whose Resize can antialias
_OLDEST_TORCH = "2.10"  # earlier exporters crash on an RPN, or fix the image's size in the graph

# An input's example, and which of its axes may vary.
Example = tuple[Tensor, dict[int, Any]]


class _RegionEncoder(nn.Module):
    """Step 1 for one (H, W, 3) image.

    The resized size is a long formula in H and W, which the exporter would simplify anew at every
    layer: for a Swin that takes minutes. So the network is traced on a ``stand_in`` with a plain
    size, and the real pixels are given out. :func:`_connect_pixels` then joins the two.
    """

    def __init__(self, detector: DBNetDetector) -> None:
        super().__init__()
        self.detector = _with_exportable_parts(detector)

    def pixel_blocks(self, batch: ImageBatch) -> Tensor:
        """(1, 3, H / S, S, W / S, S): this tells the exporter that both sides divide by S."""
        step = self.detector.preprocessing.size_divisor
        return batch.pixels.unflatten(3, (-1, step)).unflatten(2, (-1, step)).contiguous()

    def forward(
        self, image: Tensor, stand_in: Tensor, boxes: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        batch = self.detector.preprocessing([image.permute(2, 0, 1)])
        given = None
        if boxes is not None:
            given = Boxes(boxes[None], torch.ones_like(boxes[None, :, 0]).bool())
        pixels = stand_in.flatten(4, 5).flatten(2, 3)
        regions = self.detector.encode_batch(batch._replace(pixels=pixels), given)
        photos = [image.permute(2, 0, 1)]
        regions = self.detector.adapt(regions, batch.original_sizes(), given is not None, photos)
        found, features = regions.boxes[0].clone(), regions.features[0]
        if isinstance(self.detector.preprocessing, PaddedSquarePreprocessor):  # some lie in padding
            found, features = found[regions.valid[0]], features[regions.valid[0]]
        return found, features, self.pixel_blocks(batch)


def _connect_pixels(graph: Any) -> None:
    """Feed a ``_RegionEncoder``'s last output to the layers that were traced on its stand-in."""
    stand_in, pixels = graph.inputs.pop(1), graph.outputs.pop()
    ir.convenience.replace_all_uses_with(stand_in, pixels)
    graph.sort()


class _PhraseEncoder(nn.Module):
    """Step 2, from tokens."""

    def __init__(self, detector: DBNetDetector) -> None:
        super().__init__()
        self.encoder, self.head, self.taught = detector.text_encoder, detector.head, detector.taught

    def forward(self, tokens: Tensor) -> tuple[Tensor, ...]:
        text = self.encoder(tokens)
        return tuple(self.taught(text, self.head) if self.taught else self.head(text))


def _with_exportable_parts(detector: DBNetDetector) -> DBNetDetector:
    """The detector, or a copy with parts replaced, so that the original can check the result."""
    pathway = detector.region_pathway
    if isinstance(pathway, ConvRegionPathway):
        extractor = exportable(pathway.roi_extractor)
        if extractor is not pathway.roi_extractor:
            return copy.deepcopy(detector, memo={id(pathway.roi_extractor): extractor})
    return detector


def _max_roi_pool(features: Any, rois: Any, scale: float, height: int, width: int) -> Any:
    """onnxscript's own translation of torchvision's ``roi_pool`` has another signature."""
    pooled = opset18.MaxRoiPool(features, rois, pooled_shape=[height, width], spatial_scale=scale)
    return pooled, opset18.Identity(pooled)  # in place of the indices, which nothing reads


def _trace(module: nn.Module, inputs: dict[str, Example], outputs: list[str]) -> Any:
    """``module`` as an ONNX program."""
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
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"torch {torch.__version__} cannot export this model: {cause}") from error
    finally:
        logging.disable(logging.NOTSET)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return program


def _write_regions(detector: DBNetDetector, path: Path) -> None:
    image = torch.zeros(375, 500, 3, dtype=torch.uint8)
    encoder, preprocessing = _RegionEncoder(detector), detector.preprocessing
    stand_in = encoder.pixel_blocks(preprocessing([image.permute(2, 0, 1)]))
    inputs: dict[str, Example] = {
        "image": (image, {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}),
        "stand_in": (stand_in, {} if preprocessing.square else {2: Dim.DYNAMIC, 4: Dim.DYNAMIC}),
    }
    if detector.region_pathway.needs_boxes:
        inputs["given_boxes"] = torch.tensor([[0.0, 0, 99, 99]]).repeat(7, 1), {0: Dim.DYNAMIC}
    program = _trace(encoder, inputs, ["boxes", "features", "pixels"])
    _connect_pixels(program.model.graph)
    program.save(path)


def _write_phrases(detector: DBNetDetector, path: Path) -> None:
    tokens = detector.text_encoder.tokenize(["a dog", "a ball", "two"])
    axes = {0: Dim.DYNAMIC, 1: Dim.AUTO}  # some encoders read a fixed length
    _trace(_PhraseEncoder(detector), {"tokens": (tokens, axes)}, ["weights", "biases"]).save(path)


def _write_tower_tokenizers(encoder: ComposedTextEncoder, folder: Path) -> list[dict[str, Any]]:
    towers = []
    for number, tower in enumerate(encoder.tower_inputs()):
        file = f"tokenizer{number}.json"
        (folder / file).write_text(tower.tokenizer.to_str(), encoding="utf-8")
        may_cut = encoder.may_cut(number)
        towers.append(
            {"file": file, "wordings": tower.wordings, "length": tower.length, "may_cut": may_cut}
        )
    return towers


def _write_tokenizer(encoder: TextEncoder, folder: Path) -> dict[str, Any]:
    """Returns how a user turns phrases into tokens, as ``export.json`` says it."""
    if isinstance(encoder, ComposedTextEncoder):
        towers = _write_tower_tokenizers(encoder, folder)
        return {"tokens": "towers", "towers": towers, "places": encoder.places}
    if isinstance(encoder, CharCNN):
        return {"tokens": "characters"}
    if tokenizer := encoder.files().get(TOKENIZER_FILE):
        (folder / TOKENIZER_FILE).write_bytes(tokenizer)
        return {"tokens": TOKENIZER_FILE}
    return {"tokens": "custom"}


def _opened(stored: StoredModel) -> DBNetDetector:
    detector = stored.build(precision="fp32").for_inference()
    detector.require_linear("An export")
    for tower in towers_in(detector).values():  # a borrowed one cannot open while it is traced
        tower.open()
    return detector


@torch.no_grad()
def export(stored: StoredModel, folder: Path, int8: bool = False) -> None:
    """Write both graphs, ``export.json`` and any tokenizer, if they match PyTorch.

    The graphs are float32, except that ``int8`` stores and runs pretrained towers in 8 bits.
    """
    if torch.__version__ < _OLDEST_TORCH:
        raise InputError(
            f"Exporting needs torch {_OLDEST_TORCH} or later, not {torch.__version__}. In the "
            'dbnet_mm folder, run: pip install ".[export]"'
        )
    require_new_folder(folder)
    detector = traced = _opened(stored)
    if int8 and not towers_in(detector):
        raise InputError(f"--int8 is for pretrained towers, and {stored.name} has none.")
    if int8:
        round_towers(traced := _opened(stored))
    with atomic_folder(folder) as draft:
        graphs = draft / REGIONS_FILE, draft / PHRASES_FILE
        _write_regions(traced, graphs[0])
        _write_phrases(traced, graphs[1])
        if fault := find_disagreement(detector, *graphs, INT8_TOLERANCE if int8 else TOLERANCE):
            raise InputError(
                f"Nothing was written, since the export of {stored.name} by torch "
                f"{torch.__version__} differs from the model: {fault}."
            )
        settings = {
            "format_version": FORMAT_VERSION,
            **_write_tokenizer(detector.text_encoder, draft),
            "length": getattr(detector.text_encoder, "length", None),
            "needs_boxes": detector.region_pathway.needs_boxes,
            "nms_iou": stored.card.nms_iou,
            "threshold": stored.card.threshold,
            "classes": stored.card.classes,
        }
        write_json(draft / "export.json", settings)
