"""Stored models: a model folder, a checkpoint, or published towers, alone or composed.

A model folder has ``model.safetensors`` and ``model.json``. Loading runs no code from it and
builds only types that are registered already.
"""

import base64
import binascii
import json
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from dbnet_mm import __version__
from dbnet_mm.models import DBNetDetector
from dbnet_mm.models.building import build, parameters_on_meta
from dbnet_mm.models.phrases.store import PhraseStore
from dbnet_mm.models.postprocessing import DETECT_NMS_IOU
from dbnet_mm.models.pretrained import towers_closed, towers_in, weights_under
from dbnet_mm.models.regions.store import PhotoStore
from dbnet_mm.storage.migrations import CARD_VERSION, migrate_card
from dbnet_mm.storage.published import (
    DEFAULT_MODEL,
    SHIPPED_CARDS,
    is_wholly_pretrained,
    pretrained_names,
    published_model,
    published_threshold,
)
from dbnet_mm.storage.trust import checked_config
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import PathLike, atomic_folder, read_json, restore_folder, write_json
from dbnet_mm.utils.weights import (
    WEIGHTS_FILE,
    load_weights,
    read_tensors,
    remembered_digest,
    stamp_of,
    weights_file_of,
)

CARD_FILE = "model.json"
CARD_KEY = "dbnet_mm"  # in a checkpoint's meta
_DIGEST = np.dtype("<u8")
_PARTS_WITH_FILES = ("region_pathway", "text_encoder")


class ModelCard(msgspec.Struct):
    """The content of ``model.json``."""

    model: dict[str, Any]  # the detector's config
    format_version: int = CARD_VERSION
    threshold: float | None = None
    nms_iou: float = DETECT_NMS_IOU  # for detection; the threshold was measured with it
    calibration: dict[str, Any] | None = None  # how the threshold was chosen
    trained_on: list[str] = []  # marks of the annotation files, from cards of format 1
    trained_photos: str = ""  # digests of the photos, so that a test can leave them out
    classes: list[str] = []  # what it was taught, and looks for unless it is given phrases

    @property
    def detect_threshold(self) -> float:
        """The score from which a box counts as found: 0.5 for a model that was not calibrated."""
        return 0.5 if self.threshold is None else self.threshold


def pack_digests(digests: np.ndarray) -> str:
    """A set of photos as text, at 11 characters a photo. Unreadable ones have the digest 0."""
    return base64.b64encode(np.unique(digests[digests != 0]).astype(_DIGEST).tobytes()).decode()


def trained_digests(card: ModelCard) -> np.ndarray:
    try:
        return np.frombuffer(base64.b64decode(card.trained_photos, validate=True), _DIGEST)
    except (binascii.Error, ValueError):
        raise InputError("The model's list of trained_photos is damaged.") from None


@dataclass(frozen=True)
class StoredModel:
    name: str
    card: ModelCard
    weights_file: Path | None  # None where the components load their own
    folder: Path | None = None

    def files(self) -> list[Path]:
        """The files that make up the model, which a command must not write over."""
        if self.folder:
            return list(self.folder.iterdir())
        return [self.weights_file] if self.weights_file else []

    def weights(self) -> dict[str, Tensor]:
        content = read_tensors(self.weights_file) if self.weights_file else {}
        return content.get("state_dict", content)

    def _holds(self, part: str) -> bool:
        """Whether the part's weights are in the model's own file, and not in published ones."""
        return bool(self.weights_file) and part not in self.card.model.get("borrowed", ())

    @property
    def _learned_from_floats(self) -> bool:
        """Only borrowed towers train in 8 bits. A head on others may rely on what those blur."""
        is_trained = bool(self.card.trained_photos or self.card.trained_on)
        return is_trained and self._holds("region_pathway")

    def _weights_files(self, part: str) -> list[Path]:
        if self.weights_file and self._holds(part):
            return [self.weights_file]
        return list(map(weights_file_of, pretrained_names(self.card.model.get(part))))

    def fingerprint(self) -> str:
        """Identifies the weights and the settings that regions depend on, wherever they lie."""
        settings = json.dumps(self.card.model["preprocessing"], sort_keys=True)
        pathway = self.card.model["region_pathway"]
        if "towers" in pathway:  # a composition's mix is in its settings, not in its weights
            towers = [{**tower, "pretrained": None} for tower in pathway["towers"]]
            settings += json.dumps(
                {**pathway, "towers": towers, "pretrained": None}, sort_keys=True
            )
        parts = ["region_pathway", *(["adapter"] if self.card.model.get("adapter") else [])]
        return remembered_digest(settings, [f for p in parts for f in self._weights_files(p)])

    def load_into(self, detector: DBNetDetector) -> None:
        detector.allows_8_bits = not self._learned_from_floats
        if self.weights_file:
            load_weights(detector, self.weights(), self.name)

    def config(self) -> dict[str, Any]:
        """The detector's config, checked, with the folder's own files in place."""
        config = checked_config(self.card.model, self.name)
        for part in _PARTS_WITH_FILES:
            if self.folder and (self.folder / part).is_dir():
                config[part]["pretrained"] = str(self.folder / part)
        return config

    def build(self, **overrides: Any) -> DBNetDetector:
        """The detector with its weights. ``overrides`` replace top-level keys of its config."""
        with parameters_on_meta() if self.weights_file else nullcontext():
            detector = build(self.config() | overrides)
        self.load_into(detector)
        return detector.eval()

    def for_inference(self, device: torch.device, precision: str = "auto") -> DBNetDetector:
        """The detector, ready to run. It loads only what its calls turn out to need.

        A pretrained tower opens when it is first used, and what such towers make of a phrase is
        kept on disk.
        """
        config = self.config() | {"precision": precision}
        with towers_closed(), parameters_on_meta() if self.weights_file else nullcontext():
            detector = build(config)
        detector.allows_8_bits = not self._learned_from_floats
        towers = towers_in(detector)
        weights = self.weights()
        for name, tower in towers.items():
            own = weights_under(name, weights) if self._holds(name.partition(".")[0]) else None
            tower.when_opened(own, detector.prepare_part)
        if self.weights_file:
            in_towers = tuple(f"{name}." for name in towers)
            rest = {
                name: value for name, value in weights.items() if not name.startswith(in_towers)
            }
            load_weights(detector, rest, self.name)
        if any(name.startswith("text_encoder") for name in towers):
            detector.text_encoder.store = PhraseStore(self._key("text_encoder", detector, device))
        return detector.to(device).for_inference()

    def _key(self, part: str, detector: DBNetDetector, device: torch.device) -> str:
        """All that a part's output depends on, cheaply."""
        bridge = getattr(detector.part(part), "bridge", None)
        files = [*self._weights_files(part), *([bridge.path] if bridge else [])]
        model = self.card.model
        facts = __version__, model[part], model["preprocessing"], detector.precision, device.type
        floats = [tower.not_in_8_bits for tower in towers_in(detector.part(part)).values()]
        return json.dumps([facts, floats], sort_keys=True) + stamp_of(files)

    def attach_disk_caches(self, detector: DBNetDetector) -> None:
        """Have the detector's borrowed parts keep what they encode, for the next run."""
        if "region_pathway" in detector.borrowed:
            detector.photo_store = self.photo_store(detector)
        if "text_encoder" in detector.borrowed:
            key = self._key("text_encoder", detector, detector.device)
            detector.text_encoder.store = PhraseStore(key)

    def photo_store(self, detector: DBNetDetector) -> PhotoStore | None:
        """The cache of encoded photos, if the region pathway is a published one."""
        if self._holds("region_pathway"):
            return None
        return PhotoStore(self._key("region_pathway", detector, detector.device))


def _card(content: Any, origin: PathLike) -> ModelCard:
    version = content.get("format_version") if isinstance(content, dict) else None
    if isinstance(version, int) and version > CARD_VERSION:
        raise InputError(
            f"{origin} has format {version}, from a newer dbnet_mm. Upgrade to use it."
        )
    try:
        return msgspec.convert(migrate_card(content), ModelCard)
    except msgspec.ValidationError as error:
        raise InputError(f"{origin}: {error}") from None


def _open_composition(name: str, path: Path) -> StoredModel:
    card = _card(read_json(path), path)
    if not is_wholly_pretrained(card.model):
        raise InputError(
            f"{name} does not describe a composition of pretrained towers, so it needs weights. "
            "Name a model folder."
        )
    return StoredModel(name, card, None)


def open_model(name: PathLike | None = None) -> StoredModel:
    """Find a model, without loading it. By default it is OWL-ViT composed with SigLIP 2.

    ``name`` is a model folder, a work folder, a checkpoint, the JSON file of a composition of
    towers, or an OWL-ViT or OWLv2 by name or folder.
    """
    name = str(name or DEFAULT_MODEL)
    if name in SHIPPED_CARDS:
        return _open_composition(name, SHIPPED_CARDS[name])
    path = Path(name).expanduser()
    if path.is_file() and path.name == CARD_FILE:
        path = path.parent  # its weights lie beside it
    if path.is_file() and path.suffix == ".json":
        return _open_composition(name, path)
    if path.is_file():
        stored = read_tensors(path).get("meta", {}).get(CARD_KEY)
        return StoredModel(name, _card(stored, path) if stored else ModelCard({}), path)
    for folder in (path, path / "model"):
        restore_folder(folder.absolute())
        if (folder / CARD_FILE).is_file():
            card = _card(read_json(folder / CARD_FILE), folder / CARD_FILE)
            return StoredModel(name, card, folder / WEIGHTS_FILE, folder.resolve())
    card = ModelCard(published_model(name), threshold=published_threshold(name))
    return StoredModel(name, card, None)


def write_card(folder: Path, card: ModelCard) -> None:
    write_json(folder / CARD_FILE, msgspec.to_builtins(card))


def save_model(folder: PathLike, detector: DBNetDetector, card: ModelCard) -> None:
    """Write a model folder, replacing the one that is there as a whole."""
    weights = {
        name: value.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, value in detector.state_dict().items()
    }
    with atomic_folder(folder) as draft:
        write_card(draft, card)
        try:
            save_file(weights, draft / WEIGHTS_FILE)
        except SafetensorError as error:
            raise OSError(f"{folder}: {error}") from error
        (draft / WEIGHTS_FILE).chmod((draft / CARD_FILE).stat().st_mode)  # it is made private
        for part in set(_PARTS_WITH_FILES) - set(detector.borrowed):
            for name, content in getattr(detector, part).files().items():
                (draft / part / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / part / name).write_bytes(content)
