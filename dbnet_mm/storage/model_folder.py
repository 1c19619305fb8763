"""Stored models: a model folder, a checkpoint, or OWL-ViT's published towers.

A model folder has ``model.safetensors`` and ``model.json``. Loading runs no code from it and
builds only types that are registered already.
"""

import hashlib
import json
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from dbnet_mm.models import DBNetDetector
from dbnet_mm.models.building import build, parameters_on_meta
from dbnet_mm.models.owlvit import DEFAULT_MODEL
from dbnet_mm.models.postprocessing import DETECT_NMS_IOU
from dbnet_mm.storage.migrations import CARD_VERSION, migrate_card
from dbnet_mm.storage.published import DEFAULT_THRESHOLD, published_model
from dbnet_mm.storage.trust import checked_config
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import PathLike, atomic_folder, read_json, restore_folder, write_json
from dbnet_mm.utils.weights import WEIGHTS_FILE, load_weights, read_tensors, weights_file_of

CARD_FILE = "model.json"
CARD_KEY = "dbnet_mm"  # in a checkpoint's meta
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

    @property
    def detect_threshold(self) -> float:
        """The score from which a box counts as found: 0.5 for a model that was not calibrated."""
        return 0.5 if self.threshold is None else self.threshold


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

    def fingerprint(self) -> str:
        """Identifies the weights and the settings that scores depend on, wherever they lie."""
        digest = hashlib.sha256(
            json.dumps(self.card.model["preprocessing"], sort_keys=True).encode()
        )
        path = self.weights_file or weights_file_of(self.name)
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
        return digest.hexdigest()

    def load_into(self, detector: DBNetDetector) -> None:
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


def open_model(name: PathLike | None = None) -> StoredModel:
    """``name`` is a model folder, a work folder, a checkpoint, or an OWL-ViT by name or folder."""
    name = str(name or DEFAULT_MODEL)
    path = Path(name).expanduser()
    if path.is_file():
        stored = read_tensors(path).get("meta", {}).get(CARD_KEY)
        return StoredModel(name, _card(stored, path) if stored else ModelCard({}), path)
    for folder in (path, path / "model"):
        restore_folder(folder.absolute())
        if (folder / CARD_FILE).is_file():
            card = _card(read_json(folder / CARD_FILE), folder / CARD_FILE)
            return StoredModel(name, card, folder / WEIGHTS_FILE, folder.resolve())
    threshold = DEFAULT_THRESHOLD if name == DEFAULT_MODEL else None
    return StoredModel(name, ModelCard(published_model(name), threshold=threshold), None)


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
        for part in _PARTS_WITH_FILES:
            for name, content in getattr(detector, part).files().items():
                (draft / part).mkdir(exist_ok=True)
                (draft / part / name).write_bytes(content)
