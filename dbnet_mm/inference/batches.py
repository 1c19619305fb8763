"""Working through images in batches, where one bad image must not stop the others."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

import torch

from dbnet_mm.utils.images import ImageError, Photo
from dbnet_mm.utils.prefetch import prefetch

Job = TypeVar("Job")
Value = TypeVar("Value")


def _is_out_of_memory(error: Exception) -> bool:
    is_on_cpu = "allocate memory" in str(error)  # torch has no class for it
    return is_on_cpu or isinstance(error, MemoryError | torch.OutOfMemoryError)


def _work_on(
    work: Callable[[list[Photo], list[Job]], list[Value]], photos: list[Photo], jobs: list[Job]
) -> list[Value | ImageError]:
    """A batch that does not fit in memory is done again, one image at a time."""
    try:
        return list(work(photos, jobs))
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
    if len(photos) == 1:
        name = photos[0].path or f"An image of {photos[0].size}"
        return [ImageError(name, "there is not enough memory for it")]
    return [_work_on(work, [photo], [job])[0] for photo, job in zip(photos, jobs, strict=True)]


def map_batches(
    load: Callable[[Job], Photo],
    work: Callable[[list[Photo], list[Job]], list[Value]],
    jobs: Iterable[Job],
    batch_size: int,
) -> Iterator[tuple[Photo, Value] | ImageError]:
    """Each job's photo and value, or its error, in order. Two batches are decoded ahead.

    ``work`` gets the photos of a batch that could be loaded, and returns one value for each.
    """
    loaded = prefetch(lambda job: (load(job), job), jobs, 2 * batch_size)
    while batch := list(islice(loaded, batch_size)):
        good = [entry for entry in batch if not isinstance(entry, ImageError)]
        photos, own_jobs = [photo for photo, _ in good], [job for _, job in good]
        values = iter(_work_on(work, photos, own_jobs) if good else ())
        for entry in batch:
            if isinstance(entry, ImageError):
                yield entry
            else:
                value = next(values)
                yield value if isinstance(value, ImageError) else (entry[0], value)
