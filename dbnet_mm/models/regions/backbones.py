"""Fast R-CNN style backbones, and tops that turn a pooled region into a feature."""

from collections.abc import Sequence

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from dbnet_mm.models.interfaces import Component
from dbnet_mm.models.regions.levels import Level
from dbnet_mm.models.runtime.winograd import run_in_training
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.weights import load_weights, pretrained_weights

_IN_MODEL_FOLDER = "region_pathway.backbone."


@MODELS.register_module()
class LinearTop(Component):
    """Linear layers with ReLU over a flattened region, as in mmdet's ``Shared2FCBBoxHead``.

    Args:
        in_features: values in a pooled region; the pathway supplies it.
        channels: of each layer.
        init_cfg: as in mmdet.
    """

    def __init__(
        self,
        in_features: int,
        channels: Sequence[int] = (1024, 1024),
        init_cfg: dict | list[dict] | None = None,
    ) -> None:
        super().__init__(init_cfg)
        self.out_channels = channels[-1]
        self.layers = nn.ModuleList(map(nn.Linear, (in_features, *channels), channels))

    def forward(self, pooled: Tensor) -> Tensor:
        x = pooled.flatten(1)
        for layer in self.layers:
            x = layer(x).relu_()
        return x


class BackboneWithTop(Component):
    """A classification network cut in two, so that both halves start from its weights.

    The first half sees the whole image. The second, its top, sees each pooled region.
    """

    level: Level  # of the one map that it gives
    pool_size: int  # the side of a pooled region, unless the RoI extractor sets another
    out_channels: int  # of the top
    pretrained: str | None

    def forward(self, pixels: Tensor) -> tuple[Tensor]:
        """From (B, 3, H, W) to a tuple of feature maps, as in mmdet."""
        raise NotImplementedError

    def require_pool_size(self, shape: tuple[int, int]) -> None:
        """Refuse a size of pooled regions that the top cannot take."""

    def top(self, pooled: Tensor) -> Tensor:
        """From pooled regions (K, C, S, S) to (K, out_channels)."""
        raise NotImplementedError

    def _own_names(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Rename another library's weights."""
        return weights

    def init_weights(self) -> None:
        if self.pretrained is not None:
            self._load_pretrained(self.pretrained)
        super().init_weights()

    def _load_pretrained(self, name: str) -> None:
        weights = pretrained_weights(name)
        weights = self._own_names({k.removeprefix(_IN_MODEL_FOLDER): v for k, v in weights.items()})
        # Classifiers and the rest of a model folder are not needed; old files have no counters.
        own = self.state_dict()
        counters = {k: v for k, v in own.items() if k.endswith("num_batches_tracked")}
        usable = {k: v for k, v in weights.items() if k in own or k.startswith("layer")}
        load_weights(self, counters | usable, name)


@MODELS.register_module()
class VGGBackbone(BackboneWithTop):
    """VGG-16 up to conv5_3, with fc6 and fc7 on top. Other sizes give a smaller network.

    ``pretrained`` is a Hugging Face name, a timm or torchvision file, or a model folder.
    """

    _FOREIGN_NAMES = (
        *(("pre_logits.fc1.", "fc6."), ("pre_logits.fc2.", "fc7.")),
        *(("classifier.0.", "fc6."), ("classifier.3.", "fc7.")),
    )

    def __init__(
        self,
        channels: Sequence[int] = (64, 128, 256, 512, 512),
        depths: Sequence[int] = (2, 2, 3, 3, 3),
        out_channels: int = 4096,
        pool_size: int = 7,
        dropout: float = 0.3,
        pretrained: str | None = None,
        init_cfg: dict | list[dict] | None = None,
    ) -> None:
        super().__init__(init_cfg)
        self.level = Level(channels[-1], stride=2 ** (len(channels) - 1))
        self.out_channels, self.pool_size, self.pretrained = out_channels, pool_size, pretrained
        layers: list[nn.Module] = []
        previous = 3
        for width, depth in zip(channels, depths, strict=True):
            for _ in range(depth):
                layers += [nn.Conv2d(previous, width, 3, padding=1), nn.ReLU(inplace=True)]
                previous = width
            layers.append(nn.MaxPool2d(2, ceil_mode=True))
        self.features = nn.Sequential(*layers[:-1])
        self.fc6 = nn.Linear(previous * pool_size**2, out_channels)
        self.dropout = nn.Dropout(dropout)
        self.fc7 = nn.Linear(out_channels, out_channels)

    def init_weights(self) -> None:
        if self.pretrained is None:
            for layer in self.modules():
                if isinstance(layer, nn.Conv2d | nn.Linear):
                    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        super().init_weights()

    def require_pool_size(self, shape: tuple[int, int]) -> None:
        if shape != (self.pool_size, self.pool_size):
            raise InputError(
                f"VGGBackbone has pool_size={self.pool_size}, but the RoI extractor gives {shape}."
            )

    def _own_names(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        renamed = {}
        for name, value in weights.items():
            for theirs, ours in self._FOREIGN_NAMES:
                name = name.replace(theirs, ours)
            is_linear = name in ("fc6.weight", "fc7.weight")  # timm stores them as convolutions
            renamed[name] = value.flatten(1) if is_linear else value
        return renamed

    def forward(self, pixels: Tensor) -> tuple[Tensor]:
        return (run_in_training(self.features, pixels) if self.training else self.features(pixels),)

    def top(self, pooled: Tensor) -> Tensor:
        rows = pooled.flatten(1)
        if self.training and rows.is_cpu and not rows.requires_grad:
            # Padding repeats a row, and so does a box that has several phrases.
            distinct, copies = rows.unique(dim=0, return_inverse=True)
            hidden = self.fc6(distinct).index_select(0, copies)
        else:
            hidden = self.fc6(rows)
        return self.fc7(self.dropout(hidden.relu_())).relu_()


@MODELS.register_module()
class ResNetBackbone(BackboneWithTop):
    """torchvision's ResNet up to stage 4, with stage 5 and an average on top.

    Args:
        depth: 18, 34, 50, 101 or 152.
        pool_size: the side of a pooled region.
        caffe: the layout of the authors' weights: the stride on a block's first convolution,
            a stem pool padded at the end only, and an epsilon of 1e-6.
        norm_eval: keep batch statistics fixed, so that an image does not depend on its batch.
        pretrained: a Hugging Face name, a timm or torchvision file, or a model folder.
        init_cfg: as in mmdet.
    """

    def __init__(
        self,
        depth: int = 101,
        pool_size: int = 14,
        caffe: bool = False,
        norm_eval: bool = True,
        pretrained: str | None = None,
        init_cfg: dict | list[dict] | None = None,
    ) -> None:
        from torchvision.models import get_model

        super().__init__(init_cfg)
        if depth not in (18, 34, 50, 101, 152):
            raise InputError(f"There is no ResNet of depth {depth}.")
        self.pool_size, self.norm_eval, self.pretrained = pool_size, norm_eval, pretrained
        net = get_model(f"resnet{depth}", num_classes=1)
        self.out_channels = net.fc.in_features
        self.level = Level(self.out_channels // 2, stride=16)
        self.conv1, self.bn1, self.maxpool = net.conv1, net.bn1, net.maxpool
        self.layer1, self.layer2 = net.layer1, net.layer2
        self.layer3, self.layer4 = net.layer3, net.layer4
        if caffe:
            self.maxpool = nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.MaxPool2d(3, 2))
            for stage in (self.layer2, self.layer3, self.layer4):
                stage[0].conv1.stride, stage[0].conv2.stride = (2, 2), (1, 1)
            for norm in self._norms():
                norm.eps = 1e-6

    def _norms(self) -> list[nn.BatchNorm2d]:
        return [module for module in self.modules() if isinstance(module, nn.BatchNorm2d)]

    def train(self, mode: bool = True) -> "ResNetBackbone":
        super().train(mode)
        for norm in self._norms():
            norm.train(mode and not self.norm_eval)
        return self

    @torch.no_grad()
    def prepare_for_inference(self) -> None:
        """Merge each batch norm into the convolution before it."""
        for parent in list(self.modules()):
            children = list(parent.named_children())
            for (conv_name, conv), (name, norm) in zip(children, children[1:], strict=False):
                if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                    setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                    setattr(parent, name, nn.Identity())

    def forward(self, pixels: Tensor) -> tuple[Tensor]:
        stem = self.maxpool(self.bn1(self.conv1(pixels)).relu_())
        return (self.layer3(self.layer2(self.layer1(stem))),)

    def top(self, pooled: Tensor) -> Tensor:
        return self.layer4(pooled).mean((2, 3))
