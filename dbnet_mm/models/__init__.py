"""The detector and its parts, in mmdet's registries. Shapes are named as in ``dbnet_mm.ops``."""

from dbnet_mm.models.detector import DBNetDetector
from dbnet_mm.models.head import DynamicClassifierHead
from dbnet_mm.models.interfaces import RegionPathway, TextEncoder
from dbnet_mm.models.objective.assigner import RegionTextAssigner
from dbnet_mm.models.objective.losses import WeightedPairLoss
from dbnet_mm.models.objective.sampler import RegionTextSampler
from dbnet_mm.models.owlvit import OwlViTRegionPathway, OwlViTTextEncoder
from dbnet_mm.models.phrases.char_cnn import CharCNN
from dbnet_mm.models.preprocessing import ImagePreprocessor
from dbnet_mm.models.regions.backbones import ResNetBackbone, VGGBackbone
from dbnet_mm.models.regions.conv_pathway import ConvRegionPathway
from dbnet_mm.models.regions.rpn import RegionProposalNetwork

__all__ = [
    "CharCNN",
    "ConvRegionPathway",
    "DBNetDetector",
    "DynamicClassifierHead",
    "ImagePreprocessor",
    "OwlViTRegionPathway",
    "OwlViTTextEncoder",
    "RegionPathway",
    "RegionProposalNetwork",
    "RegionTextAssigner",
    "RegionTextSampler",
    "ResNetBackbone",
    "TextEncoder",
    "VGGBackbone",
    "WeightedPairLoss",
]
