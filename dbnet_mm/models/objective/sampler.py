"""Choosing the regions and the phrases of a training step."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from mmdet.registry import TASK_UTILS
from torch import Tensor

from dbnet_mm.models.structures import PhraseBatch, Regions
from dbnet_mm.ops.boxes import Boxes, nearest_boxes, take


@TASK_UTILS.register_module()
class RegionTextSampler:
    """Draws from torch's generator, which the training loop seeds at every step.

    Args:
        num_top: best proposals, always taken.
        num_random: further proposals, drawn without repeats.
        add_annotated: take every annotated box too.
        num_outside: draws from the training phrases, by frequency. A batch shares them; repeats
            are merged, and an image's own phrases are not outside for it.
        use_batch_phrases: the other images' phrases count as outside too. They cost no encoding.
        all_if_few: take all training phrases if they are at most ``num_outside``. Draws would
            seldom make a rare class a negative.
        all_regions: with a matcher, take every region, and only the matched ones as positives.
    """

    def __init__(
        self,
        num_top: int = 100,
        num_random: int = 50,
        add_annotated: bool = True,
        num_outside: int = 100,
        use_batch_phrases: bool = False,
        all_if_few: bool = False,
        all_regions: bool = False,
    ) -> None:
        self.all_if_few, self.all_regions = all_if_few, all_regions
        self.num_top, self.num_random, self.add_annotated = num_top, num_random, add_annotated
        self.num_outside, self.use_batch_phrases = num_outside, use_batch_phrases
        self._pool: tuple[Callable[[np.ndarray], list[str]], np.ndarray] | None = None

    def set_phrase_pool(self, texts: Callable[[np.ndarray], list[str]], counts: np.ndarray) -> None:
        """``counts[i]`` is phrase i's frequency, and ``texts`` looks phrases up by index."""
        self._pool = texts, np.cumsum(counts)

    def _draw_phrases(self) -> list[str]:
        if not self.num_outside:
            return []
        if self._pool is None:
            raise RuntimeError("Add TrainingStepHook to the hooks, or call set_phrase_pool first.")
        texts, cumulative = self._pool
        if self.all_if_few:
            present = np.flatnonzero(np.diff(cumulative, prepend=0))
            if len(present) <= self.num_outside:
                return texts(present)
        draws = torch.randint(int(cumulative[-1]), (self.num_outside,)).numpy()
        return texts(np.searchsorted(cumulative, draws, side="right"))

    def sample_phrases(self, own_phrases: Sequence[Sequence[str]]) -> PhraseBatch:
        index: dict[str, int] = {}
        rows = [[index.setdefault(p, len(index)) for p in phrases] for phrases in own_phrases]
        drawn = [index.setdefault(p, len(index)) for p in self._draw_phrases()]
        texts = list(index) or ["nothing"]  # unused, but keeps every parameter in the graph
        own = np.zeros((len(rows), len(texts)), bool)
        for image, row in enumerate(rows):
            own[image, row] = True
        outside = own.max(0) & self.use_batch_phrases
        outside[drawn] = True
        return PhraseBatch(texts, torch.from_numpy(own), torch.from_numpy(outside & ~own))

    def sample_regions(self, proposals: Tensor, truths: Tensor) -> tuple[Tensor, Tensor]:
        """From masks (B, R), best first, and (B, G): indices into the R + G, and their mask."""
        count = proposals.shape[1]
        priority = torch.rand(proposals.shape, device=proposals.device)
        priority[:, : self.num_top] = 2
        chosen = min(self.num_top + self.num_random, count)
        index = priority.where(proposals, -1).topk(chosen).indices.sort().values
        if self.add_annotated:
            annotated = torch.arange(count, count + truths.shape[1], device=index.device)
            index = torch.cat([index, annotated.expand(len(index), -1)], 1)
        return index, take(torch.cat([proposals, truths], 1), index)

    def sample_encoded_regions(
        self, regions: Regions, truths: Boxes, matched: Tensor | None = None
    ) -> Regions:
        """For regions that come with features: an annotated box takes one region's.

        That is the region at ``matched`` (B, G), or else the nearest.
        """
        boxes = regions.boxes.detach()
        matched = nearest_boxes(truths.xyxy, boxes) if matched is None else matched
        index, valid = self.sample_regions(regions.valid, truths.valid)
        itself = torch.arange(boxes.shape[1], device=index.device).expand(len(index), -1)
        sources = take(torch.cat([itself, matched], 1), index)
        boxes = take(torch.cat([boxes, truths.xyxy], 1), index)
        return Regions(boxes, take(regions.features, sources), valid)
