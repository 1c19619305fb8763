"""Tokenizing and METEOR in the loader's workers, ahead of the training step that needs them.

They take about as long as the rest of a step does on a GPU, and hold Python's lock meanwhile.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import get_worker_info

from dbnet_mm.models import DBNetDetector, RegionTextAssigner
from dbnet_mm.models import samples as unpack
from dbnet_mm.models.structures import PhraseWork


class CollateWithPhraseWork:
    """A ``collate_fn`` that also foresees each step's phrases, and adds their :class:`PhraseWork`.

    The step draws its phrases again, and uses the work only if they are the same. So a run's
    result never depends on its workers.

    Args:
        collate: the loader's own function.
        seed_of: gives a step's seed.
        first_step: the step that will get the loader's first batch.
    """

    def __init__(
        self,
        collate: Callable,
        detector: DBNetDetector,
        seed_of: Callable[[int], int],
        first_step: int,
    ) -> None:
        self.collate, self.detector = collate, detector
        self.seed_of, self.first_step = seed_of, first_step
        self._batches = 0  # that this worker has made
        detector.text_encoder.tokenize(["a thing"])  # what it loads, the workers inherit

    def __call__(self, items: Sequence[Any]) -> Any:
        batch, worker = self.collate(items), get_worker_info()
        if worker is None:
            return batch
        step = self.first_step + self._batches * worker.num_workers + worker.id  # they take turns
        self._batches += 1
        samples, detector = batch["data_samples"], self.detector
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed_of(step))
            phrases = detector.sampler.sample_phrases(list(map(unpack.phrases_of, samples)))
        assigner = detector.assigner
        prunes = isinstance(assigner, RegionTextAssigner) and assigner.prune
        similar = assigner.similar(phrases) if prunes else None
        tokens = detector.text_encoder.tokenize(phrases.texts)
        work = PhraseWork(phrases._replace(similar=similar), tokens)
        samples[0].set_metainfo({"phrase_work": work})
        return batch
