"""Choosing the words of a baseline from its training phrases."""

from typing import Any

import numpy as np
from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner

from dbnet_mm.engine.loop import detector_of
from dbnet_mm.models import WordVocabulary
from dbnet_mm.utils.errors import InputError


@HOOKS.register_module()
class VocabularyHook(Hook):
    """Fills an empty ``WordVocabulary``. One that came with loaded weights stays as it is."""

    priority = "VERY_HIGH"  # before anything validates the starting model

    def before_train(self, runner: Runner) -> None:
        vocabulary = detector_of(runner).text_encoder
        if not isinstance(vocabulary, WordVocabulary):
            raise InputError("VocabularyHook needs a WordVocabulary as model.text_encoder.")
        if not vocabulary.word_count:
            dataset: Any = runner.train_dataloader.dataset
            counts = dataset.phrase_counts()
            rows = np.flatnonzero(counts)
            phrases = dataset.table.phrases.take(rows)
            vocabulary.choose_words(zip(phrases, counts[rows].tolist(), strict=True))
        runner.logger.info(f"The vocabulary has {vocabulary.word_count:,} words")
