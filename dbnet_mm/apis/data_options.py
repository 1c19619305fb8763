"""Where the data is, as the commands take it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DataOptions:
    """None keeps the config's value."""

    source: str | None = None
    images: str | None = None
    split_file: str | None = None
    proposals: str | None = None
    spelling: bool | None = None
    val_source: str | None = None
    val_images: str | None = None
