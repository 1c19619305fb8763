"""Which photos a model was trained on, so that no test takes them for unseen ones."""

import hashlib
import json
from typing import Any

import numpy as np
from mmengine.runner import Runner

from dbnet_mm.data.tables.table import PhraseTable
from dbnet_mm.storage.model_folder import ModelCard, open_model, pack_digests, trained_digests
from dbnet_mm.storage.published import SHIPPED_CARDS

_STARTING_CARD = "dbnet_mm/starting_card"


def trained_mask(table: PhraseTable, card: ModelCard) -> np.ndarray:
    """(N,) bool: the photos of ``table`` that the model was trained on."""
    mask = np.isin(table.image_digests, trained_digests(card))
    # A card of format 1 knows only the annotations' digest and their place.
    place = hashlib.sha256(repr(table.info.source).encode()).hexdigest()[:32]
    if {table.info.digest, place} & set(card.trained_on):
        mask[table.split_images("train")] = True
    return mask


def remember_start(runner: Runner, card: ModelCard) -> None:
    runner.message_hub.update_info(_STARTING_CARD, card, resumed=False)


def starting_card(runner: Runner) -> ModelCard | None:
    """The card of the weights that the run loaded, if they had one."""
    return runner.message_hub.get_info(_STARTING_CARD)


def model_config(runner: Runner) -> dict[str, Any]:
    """The detector's config, as a card holds it."""
    return json.loads(json.dumps(runner.cfg.model, default=lambda type: type.__name__))


def published_card(runner: Runner) -> ModelCard | None:
    """The card of the published model that the run's residual head corrects, if there is one."""
    model = model_config(runner)
    if not model["head"].get("residual"):
        return None
    pathway = model["region_pathway"]
    is_alone = pathway["type"] == "OwlViTRegionPathway"
    parts = "region_pathway", "text_encoder"
    # A resumed run may have begun on an earlier version's default model.
    for name in [pathway.get("pretrained")] if is_alone else SHIPPED_CARDS:
        card = open_model(name).card
        if all(card.model.get(part) == model[part] for part in parts):
            return card
    return None


def starting_threshold(runner: Runner) -> ModelCard | None:
    """The card that holds the threshold of the run's model before its first step, if any does."""
    card = starting_card(runner) or published_card(runner)
    return card if card and card.threshold is not None else None


def card_of(runner: Runner, trained: bool = True) -> ModelCard:
    """The card of the run's model. It has also seen whatever its starting weights had."""
    start = starting_card(runner) or ModelCard({})
    dataset: Any = runner.train_dataloader.dataset
    table, digests = dataset.table, trained_digests(start)
    if trained:
        digests = np.concatenate([digests, table.image_digests[dataset.images]])
    card = ModelCard(model_config(runner), trained_on=start.trained_on)
    card.trained_photos = pack_digests(digests)
    if table.info.has_classes:
        card.classes = table.phrases.take(np.flatnonzero(dataset.phrase_counts()))
    return card
