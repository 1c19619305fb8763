"""Showing a loaded model examples, and saving what it was taught."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from dbnet_mm.data.tables.cache import open_table
from dbnet_mm.data.tables.table import PhraseTable
from dbnet_mm.inference.encoding import PhotoEncoder
from dbnet_mm.inference.examples import features_at
from dbnet_mm.inference.inputs import Job
from dbnet_mm.inference.teaching import Lessons, Shown, shown_boxes, shown_crop, shown_in
from dbnet_mm.models import ConvRegionPathway
from dbnet_mm.models.regions.margins import WITHOUT_MARGINS
from dbnet_mm.storage.model_folder import StoredModel
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import PathLike
from dbnet_mm.utils.outputs import require_new_folder


class Teacher:
    """Teaches the model of ``encoder``, which was loaded from ``stored``."""

    def __init__(self, stored: StoredModel, encoder: PhotoEncoder) -> None:
        self.stored, self.encoder, self.model = stored, encoder, encoder.model
        self.lessons = Lessons(self.model, stored.card.detect_threshold)

    @property
    def classes(self) -> list[str]:
        """The stored model's classes, then those that were taught since."""
        return list(dict.fromkeys([*self.stored.card.classes, *self.lessons.examples]))

    def teach(self, label: str, jobs: Iterable[Job], tiles: int | None) -> None:
        """Learn ``label`` from each job's boxes or, if it has none, from its image as a crop."""
        photos = ((self.encoder.decode(job.source, tiles), job.boxes) for job in jobs)
        shown = (
            shown_crop(photo, label) if own is None else shown_boxes(photo, own, label)
            for photo, own in photos
            if own is None or len(own)
        )
        self._learn(shown, tiles)

    def teach_from(self, source: PathLike | PhraseTable, tiles: int | None) -> None:
        """Learn each label of a dataset folder or annotation file, from all its boxes."""
        table = source if isinstance(source, PhraseTable) else open_table(source)
        self.model.require_readable(list(table.phrases))
        self._learn(shown_in(table, self.encoder.least_side(tiles)), tiles)
        shown = table.image_digests[table.object_rows(table.split_images("all"))[1]]
        self.lessons.digests = np.union1d(self.lessons.digests, shown)

    def _show(self, lessons: Lessons, shown: Shown, tiles: int | None) -> None:
        """Encode one photo, and add its examples to ``lessons``."""
        pathway, photos = self.model.region_pathway, [shown.photo]
        if isinstance(pathway, ConvRegionPathway):  # it describes any box exactly
            given = self.encoder.encode(photos, [shown.boxes], tiles)
            regions = given if pathway.needs_boxes else self.encoder.encode(photos, None, tiles)
            lessons.add(shown.labels, given.features[0], regions)
            return
        with WITHOUT_MARGINS.on():
            regions = self.encoder.encode(photos, None, tiles)
        boxes = regions.boxes.new_tensor(shown.boxes)
        lessons.add(shown.labels, features_at(regions, boxes), regions)
        if not shown.is_crop:  # its frame says nothing of how the user draws boxes
            lessons.measure(shown.labels, boxes, regions)

    def _learn(self, photos: Iterable[Shown], tiles: int | None) -> None:
        """All of the examples are learned or, if one fails, none."""
        self.model.require_linear("Teaching by example")
        with self.encoder.lock:
            lessons = self.lessons.copy()
            self.model.photo_store = self.stored.photo_store(self.model)
            try:
                for shown in photos:
                    self._show(lessons, shown, tiles)
            finally:
                self.model.photo_store = None
            if lessons.count == self.lessons.count:
                raise InputError("There is no example: give at least one box in a readable photo.")
            self.model.taught, self.lessons = lessons.classes(), lessons
            self.model.phrase_cache.clear()

    def save(self, folder: PathLike) -> None:
        """Write the model, with what it was taught, as a new model folder."""
        require_new_folder(path := Path(folder).expanduser())
        self.lessons.save(self.stored, self.classes, path)
