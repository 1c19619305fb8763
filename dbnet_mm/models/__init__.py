"""The detector and its parts, in mmdet's registries. Shapes are named as in ``dbnet_mm.ops``."""

from dbnet_mm.models.baselines.captioners import DenseCapHead, SCRCHead
from dbnet_mm.models.baselines.scene import SceneRegionPathway
from dbnet_mm.models.baselines.words import WordVocabulary
from dbnet_mm.models.detector import DBNetDetector
from dbnet_mm.models.head import DynamicClassifierHead
from dbnet_mm.models.interfaces import RegionPathway, ScoringHead, TextEncoder
from dbnet_mm.models.objective.assigner import RegionTextAssigner
from dbnet_mm.models.objective.losses import FocalPairLoss, WeightedPairLoss
from dbnet_mm.models.objective.matching import ScoreMatcher
from dbnet_mm.models.objective.sampler import RegionTextSampler
from dbnet_mm.models.phrases.char_cnn import CharCNN
from dbnet_mm.models.phrases.composed import ComposedTextEncoder
from dbnet_mm.models.phrases.owlvit import OwlViTTextEncoder
from dbnet_mm.models.phrases.siglip import SiglipTextEncoder
from dbnet_mm.models.phrases.taught import TaughtClasses
from dbnet_mm.models.preprocessing import ImagePreprocessor, PaddedSquarePreprocessor
from dbnet_mm.models.regions.adapter import RegionAdapter
from dbnet_mm.models.regions.backbones import LinearTop, ResNetBackbone, VGGBackbone
from dbnet_mm.models.regions.composed import ComposedRegionPathway
from dbnet_mm.models.regions.conv_pathway import ConvRegionPathway
from dbnet_mm.models.regions.owlvit import OwlViTRegionPathway
from dbnet_mm.models.regions.refiner import PixelRefiner
from dbnet_mm.models.regions.roi_extractors import RoIAlignExtractor, RoIPoolExtractor
from dbnet_mm.models.regions.rpn import RegionProposalNetwork
from dbnet_mm.models.regions.siglip import SiglipRegionPathway

__all__ = [
    "CharCNN",
    "ComposedRegionPathway",
    "ComposedTextEncoder",
    "ConvRegionPathway",
    "DBNetDetector",
    "DenseCapHead",
    "DynamicClassifierHead",
    "FocalPairLoss",
    "ImagePreprocessor",
    "LinearTop",
    "OwlViTRegionPathway",
    "OwlViTTextEncoder",
    "PaddedSquarePreprocessor",
    "PixelRefiner",
    "RegionAdapter",
    "RegionPathway",
    "RegionProposalNetwork",
    "RegionTextAssigner",
    "RegionTextSampler",
    "ResNetBackbone",
    "RoIAlignExtractor",
    "RoIPoolExtractor",
    "SCRCHead",
    "SceneRegionPathway",
    "ScoreMatcher",
    "ScoringHead",
    "SiglipRegionPathway",
    "SiglipTextEncoder",
    "TaughtClasses",
    "TextEncoder",
    "VGGBackbone",
    "WeightedPairLoss",
    "WordVocabulary",
]
