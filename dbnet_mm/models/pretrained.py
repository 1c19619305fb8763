"""Towers of published models: finding their files, and opening them, at once or when first used.

The weights are Google's, not the DBNet authors' or ours.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import msgspec
import torch
from torch import Tensor, nn

from dbnet_mm.models.building import build, parameters_on_meta
from dbnet_mm.models.interfaces import Component, TextEncoder
from dbnet_mm.models.phrases.cache import CopyableLock
from dbnet_mm.models.transformer import Sizes
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import read_json
from dbnet_mm.utils.thread_flag import ThreadFlag
from dbnet_mm.utils.weights import (
    WEIGHTS_FILE,
    load_weights,
    locate,
    pretrained_weights,
    weights_file_of,
)

OWLVIT_B32 = "google/owlvit-base-patch32"
SIGLIP2_B16 = "google/siglip2-base-patch16-224"
SHIPPED = Path(__file__).with_name("shipped")  # the default model, and its tables

_CLOSED = ThreadFlag()


class Family(NamedTuple):
    """Published models that share a layout."""

    name: str
    model_types: tuple[str, ...]  # as config.json says them
    files: tuple[str, ...]  # to fetch, besides the config and the weights
    optional_files: tuple[str, ...] = ()

    def read_settings(self, pretrained: str) -> tuple[Path, dict[str, Any]]:
        """The model's local folder, and the content of its ``config.json``."""
        folder = locate(pretrained, ("config.json", WEIGHTS_FILE, *self.files), self.optional_files)
        if not (folder / "config.json").is_file():
            raise InputError(f"{pretrained} is not a model: it has no model.json or config.json.")
        settings = read_json(folder / "config.json", dict)
        if (kind := settings.get("model_type")) not in self.model_types:
            raise InputError(f"{pretrained} is a {kind} model, not {self.name}.")
        return folder, settings


OWL = Family(
    "OWL-ViT or OWLv2",
    ("owlvit", "owlv2"),
    ("tokenizer_config.json", "vocab.json", "merges.txt"),
    ("special_tokens_map.json", "tokenizer.json"),
)
SIGLIP = Family("a SigLIP of fixed resolution", ("siglip",), ("tokenizer.json",))


# What a config.json means by leaving a size out, where that is not the default of ``Sizes``.
_OWL = {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5, "image_size": 768}
_OWL_TEXT = _OWL | {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
_OWL_TEXT |= {"vocab_size": 49408, "max_position_embeddings": 16}
_USUAL_SIZES = {
    ("owlvit", "vision_config"): _OWL | {"patch_size": 32},
    ("owlv2", "vision_config"): _OWL,
    ("owlvit", "text_config"): _OWL_TEXT,
    ("owlv2", "text_config"): _OWL_TEXT,
}


def unit_vectors(vectors: Tensor) -> Tensor:
    """Scale to length 1, with OWL-ViT's own guard against dividing by zero."""
    return vectors / (torch.linalg.vector_norm(vectors, dim=-1, keepdim=True) + 1e-6)


def weights_under(prefix: str, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights of the submodule ``prefix``, under the names that it gives them itself."""
    start = f"{prefix}."
    return {name[len(start) :]: value for name, value in weights.items() if name.startswith(start)}


def towers_closed() -> AbstractContextManager[None]:
    """Within it, this thread builds towers that know their sizes, but have no layers yet."""
    return _CLOSED.on()


class PretrainedTower(Component, ABC):
    """One tower of a published model. ``pretrained`` is a Hugging Face name or a folder.

    A subclass calls :meth:`open` before it uses its layers. That does nothing unless the tower was
    built within :func:`towers_closed`.
    """

    family: ClassVar[Family]
    not_in_8_bits: tuple[str, ...] = ()  # parts, by name

    def __init__(self, pretrained: str) -> None:
        super().__init__()
        self.pretrained = pretrained
        self.folder, self.settings = self.family.read_settings(pretrained)
        self.config_file = (self.folder / "config.json").read_bytes()
        self.is_open = False
        self.published_file: Path | None = None  # set where the weights can only be that file's
        self._opening = CopyableLock()
        self._stored_weights: dict[str, Tensor] | None = None
        self._prepare: Callable[[nn.Module], object] | None = None
        if not _CLOSED.is_on:
            self.open()

    def sizes(self, tower: str) -> Sizes:
        """Of the model's 'vision_config' or 'text_config'."""
        usual = _USUAL_SIZES.get((self.settings["model_type"], tower), {})
        try:
            return msgspec.convert(usual | (self.settings.get(tower) or {}), Sizes)
        except (msgspec.ValidationError, TypeError) as error:
            raise InputError(f"{self.folder / 'config.json'}, {tower}: {error}") from None

    @abstractmethod
    def add_layers(self) -> dict[str, str]:
        """Set the submodules. Returns each one's name here, with its name in the published file."""

    @property
    def is_in_model_folder(self) -> bool:
        """A model folder has all towers' weights in its own file, one or two levels up."""
        above = self.folder.absolute().parents[:2]
        has_card = any((folder / "model.json").is_file() for folder in above)
        return has_card and not (self.folder / WEIGHTS_FILE).is_file()

    def when_opened(
        self,
        weights: dict[str, Tensor] | None,
        prepare: Callable[[nn.Module], object] | None = None,
    ) -> None:
        """Have a closed tower take ``weights`` for the published ones, and then be prepared."""
        self._stored_weights, self._prepare = weights, prepare

    def open(self) -> None:
        if self.is_open:  # a compiled graph cannot take a lock
            return
        with self._opening:
            if self.is_open:
                return
            # Otherwise whoever is building the model folder loads the weights afterwards.
            has_weights = self._stored_weights is not None or not self.is_in_model_folder
            with parameters_on_meta() if has_weights else nullcontext():
                names = self.add_layers()
            if has_weights:
                load_weights(self, self._weights(names), self.pretrained)
            if self._prepare:  # after which the weights cannot change
                if has_weights and self._stored_weights is None:
                    self.published_file = weights_file_of(str(self.folder))
                self._prepare(self)
            self.is_open, self._stored_weights, self._prepare = True, None, None

    def _weights(self, names: dict[str, str]) -> dict[str, Tensor]:
        if self._stored_weights is not None:
            return self._stored_weights
        published = pretrained_weights(str(self.folder))
        weights: dict[str, Tensor] = {}
        for here, there in names.items():
            wanted = self.get_submodule(here).state_dict()
            found = weights_under(there, published)
            weights |= {f"{here}.{name}": found[name] for name in wanted if name in found}
        return weights

    def files(self) -> dict[str, bytes]:
        return {"config.json": self.config_file}


class TextTower(PretrainedTower, TextEncoder):
    """A published text tower. It reads a phrase as typed; a composition adds wordings."""

    packed_parts = ("tower",)
    length: int  # places, markers included

    @abstractmethod
    def load_tokenizer(self) -> Any:
        """A ``tokenizers.Tokenizer`` whose last token is a marker. Token 0 serves as padding."""

    @abstractmethod
    def embed(self, tokens: Tensor) -> Tensor:
        """Float32 unit vectors (T, E)."""

    def as_weights(self, embedding: Tensor) -> Tensor:
        """From (T, E) to the classifiers (T, out_channels) of this model's region features."""
        return embedding

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self.load_tokenizer()
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    def unreadable(self, phrases: Sequence[str]) -> dict[str, str]:
        markers = len(self.tokenizer.encode(""))
        limit = self.length - markers
        return {
            phrase: f"it has {len(row) - markers} tokens and the model reads {limit}"
            for phrase, row in zip(phrases, self.tokenizer.encode_batch(list(phrases)), strict=True)
            if len(row) > self.length
        }

    def forward(self, tokens: Tensor) -> Tensor:
        return self.as_weights(self.embed(tokens))


def towers_in(module: nn.Module) -> dict[str, PretrainedTower]:
    """The towers among a module and its parts, by name."""
    return {n: m for n, m in module.named_modules() if isinstance(m, PretrainedTower)}


def build_towers(configs: Sequence[dict], folder: str | None) -> list[Any]:
    """A composition's towers. In a model folder, tower n has its files in ``folder``/n."""
    towers = []
    for number, config in enumerate(configs):
        if folder and Path(folder, str(number)).is_dir():
            config = {**config, "pretrained": str(Path(folder, str(number)))}
        towers.append(build(config))
    if not towers:
        raise InputError("A composition needs at least one tower.")
    return towers


def files_of_towers(towers: Sequence[Component]) -> dict[str, bytes]:
    """The files that :func:`build_towers` looks for."""
    return {
        f"{number}/{name}": content
        for number, tower in enumerate(towers)
        for name, content in tower.files().items()
    }
