"""The last touches to a fine-tuned model, which its folder gets and its checkpoints do not.

Taught classes are rescaled so that their scores are probabilities. And since the threshold moves
with the taught phrases' scores, all other phrases are levelled: they get biases that move with it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol, runtime_checkable

import torch

from dbnet_mm.engine.judging import Judge
from dbnet_mm.evaluation.probabilities import Lines
from dbnet_mm.models import DBNetDetector


@runtime_checkable
class Leveller(Protocol):
    """A part of a model that can raise the logits of all phrases but those of the data."""

    def raise_untaught(self, model: DBNetDetector, phrases: Sequence[str], rise: float) -> None: ...


@contextmanager
def _restored(model: DBNetDetector) -> Iterator[None]:
    """Afterwards, the parts that make classifiers have their weights back."""
    parts = [part for part in (model.head, model.taught) if part is not None]
    before = [(values, values.clone()) for p in parts for values in p.state_dict().values()]
    try:
        yield
    finally:
        for values, own in before:
            values.copy_(own)


@contextmanager
def levelled(
    model: DBNetDetector,
    judge: Judge,
    lines: Lines,
    threshold: float | None,
    published: float | None,
) -> Iterator[None]:
    """Inside, untaught phrases find at ``threshold`` about what they found at ``published``."""
    with _restored(model):
        if lines and model.taught:
            model.taught.rescale(lines)
        parts = [part for part in model.modules() if isinstance(part, Leveller)]
        if parts and threshold and published:
            old, new = torch.tensor([published, threshold], dtype=torch.float64).logit().tolist()
            tables = [
                data.table for data in (judge.learnt_from, judge.held_out) if data is not None
            ]
            phrases = sorted({phrase for table in tables for phrase in table.phrases})
            for part in parts:
                part.raise_untaught(model, phrases, new - old)
        yield
