"""One split of a table, as training or test samples."""

import copy
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from mmdet.registry import DATASETS
from mmengine.logging import print_log
from torch.utils.data import Dataset

from dbnet_mm.data.proposals import ProposalStore
from dbnet_mm.data.region_store import RegionStore
from dbnet_mm.data.tables.cache import open_table
from dbnet_mm.data.tables.queries import query_sets
from dbnet_mm.data.transforms import PackPhraseInputs, build_pipeline, run_pipeline
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.images import ImageError, image_size, read_image

_BLANK_SIDE = 32
_ATTEMPTS = 1000  # at a training sample, as in mmengine's datasets


@DATASETS.register_module()
class VisualGenomePhraseDataset(Dataset):
    """Images with phrases and boxes, from Visual Genome or any other format that we read.

    A training sample has the image's own phrases as ``text``, and boxes whose labels index them.
    A test sample has its queries as ``text``, and what the metric needs as ``queries``.

    Args:
        data_root: a folder or an annotation file.
        split: train, val, test or all. None means test, or val where there is no test split.
        pipeline: our transforms or mmdet's. The dataset loads the image, the annotations and
            the proposals itself, in place of mmdet's steps for that.
        images: the image folder, if it is not beside the annotations.
        split_file: a split file other than the one beside the annotations.
        spelling: correct spelling with Enchant.
        proposals: a folder of EdgeBox files or an mmdet proposal file.
        max_proposals: how many of each image's best proposals to load.
        test_mode: give test samples.
        level: the highest query level to test.
        shuffle_phrases: a control that asks each query with another phrase's text.
        exclude: ids of images to leave out of the split.
        seed: for the split, where the source has none, and the query sets.
        lazy_init: open nothing until it is needed.
    """

    def __init__(
        self,
        data_root: str,
        split: str | None = "train",
        pipeline: Sequence[dict | Callable] = (),
        images: str | None = None,
        split_file: str | None = None,
        spelling: bool = False,
        proposals: str | None = None,
        max_proposals: int = 1000,
        test_mode: bool = False,
        level: int = 2,
        shuffle_phrases: bool = False,
        exclude: Sequence[int] = (),
        seed: int = 0,
        lazy_init: bool = False,
    ) -> None:
        self._source = data_root, images, split_file, spelling, seed
        self._proposal_path, self.max_proposals = proposals, max_proposals
        self._split, self.test_mode, self.level, self.seed = split, test_mode, level, seed
        self.shuffle_phrases, self.exclude = shuffle_phrases, exclude
        self.pipeline = build_pipeline(pipeline)
        self.stored_regions: RegionStore | None = None
        self.stored_pixels: Sequence[np.ndarray] = ()  # to go with those: each image, shrunk
        self.metainfo: dict[str, Any] = {"classes": (), "palette": "random"}
        self._ready = False
        if not lazy_init:
            self.full_init()

    def full_init(self) -> None:
        if self._ready:
            return
        table = self.table = open_table(*self._source)
        self.split = self._split or table.default_test_split()
        images = table.split_images(self.split)
        self.images = images[~np.isin(table.image_ids[images], self.exclude)]
        readable = self.images[table.image_readable[self.images]]
        if not self.test_mode:
            self.images = readable
        if not len(self.images):
            raise InputError(f"{table.info.source}: the {self.split} split has no images.")
        self.proposals = None
        if self._proposal_path is not None:
            self.proposals = ProposalStore(Path(self._proposal_path).expanduser())
            ids, paths = table.image_ids[readable].tolist(), table.image_paths.take(readable)
            self.proposals.require(ids, paths)
        self.metainfo.update(digest=table.info.digest, split=self.split)
        if self.test_mode:
            self._make_queries()
        self._ready = True

    def _make_queries(self) -> None:
        table = self.table
        self.queries = query_sets(table, self.images, self.level, self.seed)
        if not self.queries.levels.any():
            raise InputError(f"{table.info.source}: the {self.split} split has no regions.")
        self.metainfo.update(level=self.level, official_queries=self.queries.official)
        if table.info.has_classes:
            names = zip(table.phrase_ids.tolist(), table.phrases, strict=True)
            self.metainfo.update(class_names=dict(names))
        if self.shuffle_phrases:
            self._asked = np.unique(self.queries.phrases.values)
            self._shuffled = np.random.default_rng(self.seed).permutation(self._asked)

    def as_test_set(self, most: int) -> "VisualGenomePhraseDataset":
        """Up to ``most`` of these training images as test samples, without augmentation."""
        # Annotated images come first, so that a set of mostly empty ones still has truths.
        drawn = np.random.default_rng(self.seed).permutation(len(self))
        is_empty = ~np.isin(drawn, self.table.object_rows(self.images)[1])
        chosen = np.sort(drawn[np.argsort(is_empty, kind="stable")][:most])
        other = copy.copy(self)
        other.images, other.metainfo = self.images[chosen], dict(self.metainfo)
        other.test_mode, other.pipeline = True, [PackPhraseInputs()]
        store = self.stored_regions  # the annotated boxes among them would give the answers away
        other.stored_regions = store.take(chosen) if store and not store.has_annotated else None
        other.stored_pixels = self.stored_pixels and [self.stored_pixels[i] for i in chosen]
        other._make_queries()
        return other

    def __len__(self) -> int:
        self.full_init()
        return len(self.images)

    def phrase_counts(self) -> np.ndarray:
        """How often each phrase of the table occurs in this split."""
        table = self.table
        regions, _ = table.object_rows(self.images)
        counts = np.bincount(table.region_phrases[regions], minlength=len(table.phrases))
        return table.phrase_frequency * (counts > 0) if len(table.phrase_frequency) else counts

    def load_image(self, index: int) -> np.ndarray:
        """(H, W, 3) uint8 RGB."""
        image = self.images[index]
        return read_image(self.table.image_paths[image], bool(self.table.image_upright[image]))

    def aspect_ratio(self, index: int) -> float:
        """Width over height, from the file's header. It is 0 for a file that cannot be read."""
        image = self.images[index]
        try:
            size = image_size(self.table.image_paths[image], bool(self.table.image_upright[image]))
        except ImageError:  # loading it will report that
            return 0.0
        return size[0] / size[1]

    def load_proposals(self, index: int) -> np.ndarray | None:
        """(R, 4), best first, or None if the model makes its own."""
        if self.proposals is None:
            return None
        image = self.images[index]
        boxes = self.proposals.get(int(self.table.image_ids[image]), self.table.image_paths[image])
        return boxes[: self.max_proposals]

    def annotations(self, index: int, shape: tuple[int, int]) -> dict[str, Any]:
        """The phrases and boxes to train on, clipped to the image's height and width."""
        regions = self.table.regions_of(self.images[index])
        height, width = shape
        # A phrase that nobody looked for is no negative: it is ignored over the whole image.
        unverified = self.table.unverified_phrases(self.images[index])
        everywhere = np.tile([0, 0, width, height], (len(unverified), 1))
        boxes = np.concatenate([self.table.boxes[regions], everywhere])
        owners = np.concatenate([self.table.region_phrases[regions], unverified])
        crowd = np.concatenate([self.table.region_crowd[regions], np.ones(len(unverified), bool)])
        boxes = boxes.clip(0, [width, height] * 2).astype(np.float32)
        inside = (boxes[:, 2:] > boxes[:, :2]).all(1)
        phrases, labels = np.unique(owners[inside], return_inverse=True)
        return {
            "text": self.table.phrases.take(phrases),
            "gt_bboxes": boxes[inside],
            "gt_bboxes_labels": labels,
            "gt_ignore_flags": crowd[inside],
        }

    def _load(self, index: int) -> dict[str, Any]:
        """The pixels, or the stored regions. A blank image stands in where there are no pixels."""
        image = self.images[index]
        results: dict[str, Any] = {
            "img_id": int(self.table.image_ids[image]),
            "img_path": self.table.image_paths[image],
        }
        pixels: np.ndarray = np.zeros((_BLANK_SIDE, _BLANK_SIDE, 3), np.uint8)
        if (store := self.stored_regions) is not None:
            shape, boxes, features = store.get(index)
            if index in store.errors:
                results["image_error"] = store.errors[index]
            pixels = self.stored_pixels[index] if self.stored_pixels else pixels
            return results | {"img": pixels, "ori_shape": shape, "regions": (boxes, features)}
        try:
            pixels = cv2.cvtColor(self.load_image(index), cv2.COLOR_RGB2BGR)  # mmdet's order
            proposals = self.load_proposals(index)
        except ImageError as error:
            results["image_error"] = str(error)
            proposals = np.zeros((0, 4), np.float32)
        if self.proposals is not None:
            results["proposals"] = proposals
        return results | {
            "img": pixels,
            "img_shape": pixels.shape[:2],
            "ori_shape": pixels.shape[:2],
        }

    def _train_sample(self, index: int) -> dict[str, Any]:
        for offset in range(len(self)):
            position = (index + offset) % len(self)
            results = self._load(position)
            if "image_error" not in results:
                return results | self.annotations(position, results["ori_shape"])
            print_log(f"Skipped {results['image_error']}", "current", logging.WARNING)
        raise InputError(f"No training image can be read any more: {results['image_error']}")

    def _test_sample(self, index: int) -> dict[str, Any]:
        phrases = self.queries.phrases[index]
        if self.shuffle_phrases:
            phrases = self._shuffled[np.searchsorted(self._asked, phrases)]
        return self._load(index) | {
            "text": self.table.phrases.take(phrases),
            "queries": self.queries.of_image(index),
        }

    def __getitem__(self, key: int | tuple[int, int]) -> Any:
        """``key`` is an index, or an index and a seed for augmentation."""
        index, seed = key if isinstance(key, tuple) else (key, None)
        index = range(len(self))[index]
        if self.test_mode:
            return run_pipeline(self.pipeline, self._test_sample(index), seed)
        # Without a seed from the sampler, draw one from numpy's generator, which the Runner seeds.
        seed = int(np.random.randint(2**31)) if seed is None else seed
        for attempt in range(_ATTEMPTS):  # a step may drop a sample, such as a crop with no box
            results = self._train_sample((index + attempt) % len(self))
            if (packed := run_pipeline(self.pipeline, results, seed + attempt)) is not None:
                return packed
        raise InputError(f"The training pipeline dropped {_ATTEMPTS:,} samples in a row.")
