"""Converting the DBNet authors' released TensorFlow weights into a model folder."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from numpy.lib import format as npy
from torch import Tensor, nn

from dbnet_mm.models import DBNetDetector, VGGBackbone
from dbnet_mm.models.building import build
from dbnet_mm.storage.model_folder import ModelCard, save_model
from dbnet_mm.utils.array_pickle import unpickle_arrays
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.outputs import require_new_folder

_TEXT_CONVS = ("conv1", "conv2_1", "conv2_2", "conv2_3", "conv3_1", "conv3_2")
_NORM_FIELDS = {
    "weight": "scale",
    "bias": "offset",
    "running_mean": "mean",
    "running_var": "variance",
}


class ReleasedFile:
    """A ``.npy`` file that holds a pickled dictionary of layers."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as stream:
            try:
                is_first_version = npy.read_magic(stream) == (1, 0)
                (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(
                    stream
                )
            except ValueError as error:
                raise InputError(f"{path} is not a .npy file: {error}") from None
            content = unpickle_arrays(stream, path)
        if isinstance(content, np.ndarray) and content.size == 1:
            content = content.item()
        if not isinstance(content, dict):
            raise InputError(f"{path} does not hold a dictionary of layers.")
        self.layers: dict[str, Any] = content

    def array(self, layer: str, field: str | None, *shape: int) -> Tensor:
        """The authors' loader takes any array of the right size, so this one does too."""
        name = f"{layer}/{field}" if field else layer
        try:
            values = np.array(
                self.layers[layer][field] if field else self.layers[layer], np.float32
            )
        except (KeyError, IndexError, TypeError, ValueError):
            raise InputError(f"{self.path} has no array {name}. Is it the right file?") from None
        if values.size != np.prod(shape):
            raise InputError(f"{self.path}: {name} has the shape {values.shape}, not {shape}.")
        return torch.from_numpy(values.reshape(shape))

    def fill(self, module: Any, layer: str) -> None:
        if isinstance(module, nn.BatchNorm2d):
            for ours, theirs in _NORM_FIELDS.items():
                getattr(module, ours).copy_(self.array(layer, theirs, module.num_features))
            return
        outputs, inputs, *kernel = module.weight.shape
        weight = self.array(layer, "weights", *kernel, inputs, outputs)
        module.weight.copy_(weight.permute(3, 2, 0, 1) if kernel else weight.T)
        if module.bias is not None:
            module.bias.copy_(self.array(layer, "biases", outputs))


def _vgg_layers(backbone: VGGBackbone) -> Iterator[tuple[nn.Module, str]]:
    stage, position = 1, 0
    for module in backbone.features:
        if isinstance(module, nn.MaxPool2d):
            stage, position = stage + 1, 0
        elif isinstance(module, nn.Conv2d):
            position += 1
            yield module, f"conv{stage}_{position}"
    yield backbone.fc6, "fc6"
    yield backbone.fc7, "fc7"


def _resnet_layers(backbone: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    yield backbone.get_submodule("conv1"), "conv1"
    yield backbone.get_submodule("bn1"), "bn_conv1"
    for name, module in backbone.named_modules():
        if part := re.fullmatch(r"layer(\d)\.(\d+)\.(?:(?:conv|bn)(\d)|downsample\.\d)", name):
            stage, index = int(part[1]) + 1, int(part[2])
            block = f"b{index}" if index and stage in (3, 4) else "abc"[index]
            branch = "2" + "abc"[int(part[3]) - 1] if part[3] else "1"
            kind = "res" if isinstance(module, nn.Conv2d) else "bn"
            yield module, f"{kind}{stage}{block}_branch{branch}"


def _fill_text(detector: DBNetDetector, file: ReleasedFile) -> None:
    encoder: Any = detector.text_encoder
    head: Any = detector.head
    for module, layer in zip(encoder.convs, _TEXT_CONVS, strict=True):
        file.fill(module, layer)
    file.fill(encoder.fc, "fc4")
    for number, (module, slopes) in enumerate(zip(head.hidden, head.slopes, strict=True), 1):
        file.fill(module, f"pre_dy_fc{number}")
        if f"pre_dy_fc{number}_relu" in file.layers:
            slopes.copy_(file.array(f"pre_dy_fc{number}_relu", None, len(slopes)))
    channels, hidden = head.weight_map.weight.shape
    # Their probability is a softmax over (-z, z), which is the sigmoid of 2z.
    weight = 2 * file.array("dy_param", "weights", hidden, channels + 1).T
    bias = 2 * file.array("dy_param", "biases", channels + 1)
    for module, rows in (
        (head.weight_map, slice(channels)),
        (head.bias_map, slice(channels, None)),
    ):
        module.weight.copy_(weight[rows])
        module.bias.copy_(bias[rows])


def default_config(visual: ReleasedFile) -> str:
    return "dbnet_vgg16_edgebox_vg" if "fc6" in visual.layers else "dbnet_r101_edgebox_vg"


@torch.no_grad()
def convert(cfg: Config, visual: ReleasedFile, text: ReleasedFile | None, out: Path) -> None:
    """Without ``text`` the text pathway is left untrained: the folder is a starting point."""
    require_new_folder(out)
    config = cfg.model.to_dict()
    config["region_pathway"]["backbone"]["pretrained"] = None
    detector = build(config)
    backbone = detector.region_pathway.backbone
    is_vgg = isinstance(backbone, VGGBackbone)
    for module, layer in _vgg_layers(backbone) if is_vgg else _resnet_layers(backbone):
        visual.fill(module, layer)
    if text is not None:
        _fill_text(detector, text)
    save_model(out, detector, ModelCard(config))
