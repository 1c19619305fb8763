"""The order of training images."""

import itertools
from collections.abc import Iterator, Sized

import numpy as np
from mmdet.registry import DATA_SAMPLERS
from mmengine.dist import get_dist_info
from torch.utils.data import Sampler


@DATA_SAMPLERS.register_module()
class ResumableSampler(Sampler):
    """An endless shuffled stream that can start anywhere, at no cost.

    Yields (index, seed). The seed drives that sample's augmentation, so a sample is the same
    whichever worker loads it.
    """

    def __init__(self, dataset: Sized, seed: int | None = None) -> None:
        self.size = len(dataset)
        self.seed = seed or 0
        self.start = 0  # samples that this rank has had already
        self.rank, self.world_size = get_dist_info()

    def __iter__(self) -> Iterator[tuple[int, int]]:
        epoch = -1
        for draw in itertools.count(self.start * self.world_size + self.rank, self.world_size):
            if draw // self.size != epoch:
                epoch = draw // self.size
                rng = np.random.default_rng([self.seed, epoch])
                order, seeds = rng.permutation(self.size), rng.integers(2**32, size=self.size)
            yield int(order[draw % self.size]), int(seeds[draw % self.size])

    def __len__(self) -> int:
        return self.size
