"""The image tower of OWL-ViT (Minderer et al., ECCV 2022) and OWLv2 (NeurIPS 2023).

Both score (cos(image, text) + shift) x scale. That is DBNet's linear form, with
feature = scale x [unit image embedding, shift] and w = [unit text embedding, 1].
"""

import hashlib

import torch
from mmdet.registry import MODELS
from safetensors.torch import save
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_convert

from dbnet_mm.models.interfaces import RegionPathway
from dbnet_mm.models.objective.sampler import RegionTextSampler
from dbnet_mm.models.phrases.owlvit import OwlViTTextEncoder
from dbnet_mm.models.phrases.store import PhraseStore
from dbnet_mm.models.pretrained import (
    OWL,
    OWLVIT_B32,
    SHIPPED,
    PretrainedTower,
    towers_closed,
    unit_vectors,
    weights_under,
)
from dbnet_mm.models.runtime.precision import full_precision
from dbnet_mm.models.structures import ImageBatch, Regions
from dbnet_mm.models.transformer import Encoder, PatchEmbeddings, group
from dbnet_mm.ops.boxes import Boxes, clip_boxes, giou_loss, nearest_boxes, take
from dbnet_mm.ops.tensors import masked_mean
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.weights import read_tensors, stamp_of, weights_file_of

WORDS_FILE = "words.safetensors"
# Of B/32's config.json, which every model folder made from it has kept.
_B32_DIGEST = "b5934e0d2933194b8a85f93674e577feaa1a1ba2dc1d143b2d5e5305ff7a9d7c"
_SHARE_OF_BEST = 0.7


def word_logits(features: Tensor, words: Tensor) -> Tensor:
    """(B, R, W), from features (B, R, E + 1) and unit text vectors (W, E)."""
    return features[..., :-1] @ words.T + features[..., -1:]


def word_objectness(logits: Tensor) -> Tensor:
    """(B, R): how well each region fits some word, from :func:`word_logits`.

    Each word's logits are lowered by a share of its best in the photo. So the one faint spoon
    comes before the twentieth clear person, and the first regions serve any phrase.
    """
    return (logits - _SHARE_OF_BEST * logits.amax(1, keepdim=True)).amax(2)


def _in_8_bits(vectors: Tensor) -> Tensor:
    """Only the directions of words matter, and 8 bits hold them."""
    return (vectors * 127 / vectors.abs().amax(1, keepdim=True)).round().to(torch.int8)


def pack_words(vectors: Tensor) -> bytes:
    """The content of a ``WORDS_FILE``."""
    return save({"words": _in_8_bits(vectors).cpu().contiguous()})


def _box_bias(grid: int) -> Tensor:
    """(R, 4): logits of the box that each patch starts from, a square about its last corner."""
    ends = torch.arange(1, grid + 1) / grid
    centres = torch.cartesian_prod(ends, ends).flip(1)
    boxes = F.pad(centres, (0, 2), value=1 / grid)
    return (boxes + 1e-4).log() - (1e-4 - boxes).log1p()


class _ThreeLayers(nn.Module):
    def __init__(self, width: int, out_channels: int) -> None:
        super().__init__()
        self.dense0, self.dense1 = nn.Linear(width, width), nn.Linear(width, width)
        self.dense2 = nn.Linear(width, out_channels)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.dense2(F.gelu(self.dense1(F.gelu(self.dense0(tokens)))))


@MODELS.register_module()
class OwlViTRegionPathway(PretrainedTower, RegionPathway):
    """The image tower of an OWL-ViT or OWLv2. Each patch predicts one box.

    Many patches predict nearly the same box, and the model lets only one of them score. So regions
    are ordered by objectness, and a given box takes the feature of the first that fits it. OWLv2
    predicts objectness; for OWL-ViT it is :func:`word_objectness`.

    Args:
        pretrained: a Hugging Face name or a folder.
        box_loss_weight: of the GIoU loss that pulls a predicted box to each annotated one.
        objectness_weight: every logit of a region gains this times its objectness. That favours
            whole things over parts and silenced twins, and the clear ones of a crowd.
        word_weight: the same for its best logit for any word, which lifts all of a crowd. For
            OWLv2 the two are one.
    """

    family = OWL
    float32_parts = ("class_head", "box_head", "objectness_head")
    packed_parts = ("tower",)
    # Most of its inputs are too small beside the others for 8 bits, which lowered every score.
    not_in_8_bits = ("tower.encoder.layers.0.mlp.fc2",)
    box_bias: Tensor
    _words: Tensor | None

    def __init__(
        self,
        pretrained: str = OWLVIT_B32,
        box_loss_weight: float = 1.0,
        objectness_weight: float = 0.0,
        word_weight: float = 0.0,
    ) -> None:
        super().__init__(pretrained)
        self.image_size = self.sizes("vision_config").image_size
        self.out_channels = self.sizes("text_config").hidden_size + 1
        self.box_loss_weight = box_loss_weight
        self.objectness_weight, self.word_weight = objectness_weight, word_weight
        self.register_buffer("_words", None, persistent=False)

    @property
    def predicts_objectness(self) -> bool:
        return self.settings["model_type"] == "owlv2"

    def add_layers(self) -> dict[str, str]:
        kind, sizes = self.settings["model_type"], self.sizes("vision_config")
        width = sizes.hidden_size
        self.tower = group(
            embeddings=PatchEmbeddings(sizes, with_class_token=True),
            pre_layernorm=sizes.norm(),
            encoder=Encoder(sizes),
            post_layernorm=sizes.norm(),
        )
        self.layer_norm = sizes.norm()
        self.class_head = group(
            dense0=nn.Linear(width, self.sizes("text_config").hidden_size),
            logit_shift=nn.Linear(width, 1),
            logit_scale=nn.Linear(width, 1),
        )
        self.box_head = _ThreeLayers(width, 4)
        self.register_buffer("box_bias", _box_bias(sizes.grid), persistent=False)
        heads = ["layer_norm", "class_head", "box_head"]
        if self.predicts_objectness:
            self.objectness_head = _ThreeLayers(width, 1).requires_grad_(False)  # it has no loss
            heads.append("objectness_head")
        return {"tower": f"{kind}.vision_model"} | {name: name for name in heads}

    def words(self) -> Tensor:
        """Unit text vectors (W, E) of common words. B/32's ship with the package."""
        if self._words is None:
            if (self.folder / WORDS_FILE).is_file():
                vectors = read_tensors(self.folder / WORDS_FILE)["words"]
            elif hashlib.sha256(self.config_file).hexdigest() == _B32_DIGEST:
                vectors = read_tensors(SHIPPED / "owlvit-words.safetensors")["words"]
            else:
                vectors = _in_8_bits(self._encode_words())  # as a saved copy will have them
            self._words = F.normalize(vectors.float(), dim=1).to(self.box_bias.device)
        return self._words

    @torch.no_grad()
    def _encode_words(self) -> Tensor:
        """Ask the model's own text tower. The answer is kept on disk."""
        if self.is_in_model_folder:  # written before model folders held the words
            weights_file = weights_file_of(str(self.folder.parent))
            folder = self.folder.parent / "text_encoder"
            weights = weights_under("text_encoder", read_tensors(weights_file))
        else:
            weights_file, folder, weights = weights_file_of(str(self.folder)), self.folder, None
        with towers_closed():
            encoder = OwlViTTextEncoder(str(folder))
        encoder.when_opened(weights)
        encoder.store = PhraseStore(stamp_of([weights_file]))
        phrases, cpu = encoder.known_phrases() or ["a thing"], torch.device("cpu")
        with full_precision(cpu):
            return encoder.eval().encode_phrases(phrases, cpu)[:, :-1]

    def files(self) -> dict[str, bytes]:
        words = {} if self.predicts_objectness else {WORDS_FILE: pack_words(self.words())}
        return super().files() | words

    def prepare_for_inference(self) -> None:
        if hasattr(self, "tower") and not self.predicts_objectness:
            self.words()  # an exporter's trace could not read them from their file

    def encode_patches(self, images: ImageBatch) -> Tensor:
        """The tower's work: float32 tokens (B, R, C), which the heads turn into regions."""
        self.open()
        if images.pixels.shape[2:] != (self.image_size, self.image_size):
            raise InputError(f"This OWL-ViT needs preprocessing.short_side={self.image_size}.")
        tower = self.tower
        tokens = tower.encoder(tower.pre_layernorm(tower.embeddings(images.pixels)))
        tokens = tower.post_layernorm(tokens)
        with full_precision(tokens.device):
            return self.layer_norm((tokens[:, 1:] * tokens[:, :1]).float())

    def regions_of_patches(self, tokens: Tensor) -> Regions:
        """Each token's box and feature, ordered by objectness."""
        self.open()
        with full_precision(tokens.device):
            centred = (self.box_head(tokens) + self.box_bias).sigmoid()
            head = self.class_head
            scale = F.elu(head.logit_scale(tokens)) + 1
            embedding = unit_vectors(head.dense0(tokens))
            features = torch.cat([embedding, head.logit_shift(tokens)], -1) * scale
            if self.predicts_objectness:
                objectness = best = self.objectness_head(tokens.detach())[..., 0]
            else:
                logits = word_logits(features.detach(), self.words())
                objectness, best = word_objectness(logits), logits.amax(2)
            gain = self.objectness_weight * objectness + self.word_weight * best
            features = torch.cat([features[..., :-1], features[..., -1:] + gain[..., None]], -1)
        boxes = box_convert(centred, "cxcywh", "xyxy") * self.image_size
        order = objectness.argsort(dim=1, descending=True)
        return Regions(take(boxes, order), take(features, order), torch.ones_like(order).bool())

    def _predict(self, images: ImageBatch) -> Regions:
        regions = self.regions_of_patches(self.encode_patches(images))
        # OWLv2 pads a photo to a square, and boxes the padding too. Such boxes go last, invalid.
        if self.predicts_objectness:
            centres = (regions.boxes[..., :2] + regions.boxes[..., 2:]) / 2
            inside = (centres <= images.sizes[:, None]).all(2)
            rank = torch.arange(inside.shape[1], device=inside.device)
            order = (rank + inside.shape[1] * ~inside).argsort(1)
            return Regions(*(take(column, order) for column in regions._replace(valid=inside)))
        return regions

    def forward(self, images: ImageBatch, boxes: Boxes | None = None) -> Regions:
        regions = self._predict(images)
        if boxes is None:
            return regions
        nearest = nearest_boxes(*(clip_boxes(b, images.sizes) for b in (boxes.xyxy, regions.boxes)))
        return Regions(boxes.xyxy, take(regions.features, nearest), boxes.valid)

    def training_regions(
        self, images: ImageBatch, proposals: Boxes | None, truths: Boxes, sampler: RegionTextSampler
    ) -> tuple[Regions, dict[str, Tensor]]:
        if proposals is not None:
            raise InputError("OWL-ViT trains on its own boxes; leave --proposals out.")
        regions = self._predict(images)
        nearest = nearest_boxes(truths.xyxy, regions.boxes.detach())
        error = giou_loss(take(regions.boxes, nearest), truths.xyxy)
        losses = {"loss_box": self.box_loss_weight * masked_mean(error, truths.valid)}
        return sampler.sample_encoded_regions(regions, truths), losses
