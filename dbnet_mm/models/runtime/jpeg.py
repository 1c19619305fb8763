"""Decoding JPEGs on a GPU, to pixels that differ from Pillow's only by the decoders' rounding."""

import os
import threading
from functools import cache
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from torchvision import io

from dbnet_mm.utils.images import ImageFile, Photo, decoding, open_image, orientation_of

_MOST_PIXELS = 1 << 26  # it decodes at full size, where Pillow can skip detail
_END_OF_IMAGE = b"\xff\xd9"
# By EXIF orientation: whether to swap rows and columns, and then which axes to mirror.
_UPRIGHT = {2: (False, [1]), 3: (False, [0, 1]), 4: (False, [0]), 5: (True, [])}
_UPRIGHT |= {6: (True, [1]), 7: (True, [0, 1]), 8: (True, [0])}
_DECODING = threading.Lock()


def can_decode_on(device: torch.device) -> bool:
    # torchvision 0.29 announces the removal of its decoder.
    return device.type not in ("cpu", "mps") and hasattr(io, "decode_jpeg")


@cache
def _stream_of(device: torch.device) -> Any:
    """The decoder's own, so that it neither waits for the model nor writes to its memory."""
    # Torch deals streams out in turn. This priority has its own, which no CUDA graph records.
    return torch.get_device_module(device).Stream(device, priority=-1)


def _is_ordinary(image: Image.Image) -> bool:
    """A baseline JPEG in grey or YCbCr, as cameras write them."""
    is_unusual = image.info.get("progressive") or image.info.get("adobe_transform") == 0
    is_small = image.width * image.height <= _MOST_PIXELS
    return image.format == "JPEG" and image.mode in ("RGB", "L") and is_small and not is_unusual


def _decode(content: bytes, device: torch.device, reduction: int, orientation: int) -> Tensor:
    data = torch.frombuffer(bytearray(content), dtype=torch.uint8)
    pixels = io.decode_jpeg(data, io.ImageReadMode.RGB, device).to(device)
    if reduction > 1:
        pixels = F.avg_pool2d(pixels.float(), reduction, ceil_mode=True).round_().byte()
    is_sideways, mirrored = _UPRIGHT.get(orientation, (False, []))
    pixels = pixels.permute(2, 1, 0) if is_sideways else pixels.permute(1, 2, 0)
    return (pixels.flip(mirrored) if mirrored else pixels).contiguous()


def read_jpeg_on(device: torch.device, file: ImageFile, least_side: int) -> Photo | None:
    """As ``read_photo``, with the pixels on ``device``. None for a file to leave to Pillow.

    That is any but an ordinary JPEG, and any that may be damaged: Pillow says what is wrong.
    """
    with open_image(file) as image:
        if not _is_ordinary(image):
            return None
        (width, height), orientation = image.size, orientation_of(image)
        image.draft(None, (least_side, least_side))
        reduction = round(width / image.width)
    path = None if isinstance(file, bytes) else os.fspath(file)
    with decoding(path or "An image"):
        content = file if isinstance(file, bytes) else Path(file).read_bytes()
    if not content.endswith(_END_OF_IMAGE):
        return None

    gpu: Any = torch.get_device_module(device)
    models_stream, stream = gpu.current_stream(device), _stream_of(device)
    with _DECODING, gpu.stream(stream):
        try:
            pixels = _decode(content, device, reduction, orientation)
        except RuntimeError:
            return None
        finally:
            stream.synchronize()
    pixels.record_stream(models_stream)  # or its memory could be reused before the model reads it
    return Photo(pixels, (height, width) if orientation in range(5, 9) else (width, height), path)
