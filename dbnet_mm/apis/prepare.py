"""Building a dataset's cache ahead of time."""

from typing import TYPE_CHECKING

import numpy as np

from dbnet_mm.apis.data_options import DataOptions
from dbnet_mm.data.tables.cache import describe, open_table
from dbnet_mm.data.tables.report import Report
from dbnet_mm.data.tables.table import PhraseTable
from dbnet_mm.utils.errors import import_modules
from dbnet_mm.utils.progress import progress

if TYPE_CHECKING:
    from dbnet_mm.models import TextEncoder

_CHUNK = 20_000


def unreadable_report(table: PhraseTable, images: np.ndarray, encoder: "TextEncoder") -> str:
    """Counts the phrases of ``images`` that a text encoder reads only in part."""
    phrases = np.unique(table.region_phrases[table.object_rows(images)[0]])
    report = Report()
    for start in progress(range(0, len(phrases), _CHUNK), "Checking phrases"):
        found = encoder.unreadable(table.phrases.take(phrases[start : start + _CHUNK]))
        names = [f"{phrase[:80]!r}: {reason}" for phrase, reason in found.items()]
        report.add("Phrases that the model reads only in part", names)
    return report.summary()


def prepare(data: DataOptions, config: str | None = None, options: dict | None = None) -> str:
    """Returns the report. A config supplies the text settings, and the model's limits."""
    if config is None:
        assert data.source is not None
        return describe(open_table(data.source, data.images, data.split_file, bool(data.spelling)))

    from dbnet_mm.apis.config import load_config, table_of, with_data
    from dbnet_mm.models.building import build, parameters_on_meta

    cfg = with_data(load_config(config, options), data)
    table = table_of(cfg.train_dataloader.dataset)
    import_modules(cfg.get("custom_imports", {}).get("imports", []))
    with parameters_on_meta():
        encoder = build(cfg.model.text_encoder)
    unreadable = unreadable_report(table, table.split_images("all"), encoder)
    return "\n".join(filter(None, [describe(table), unreadable]))
