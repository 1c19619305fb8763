"""A Gradio page for trying a model, and for searching an index."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import TYPE_CHECKING, Any

import gradio as gr
import numpy as np
from PIL import Image

from dbnet_mm.inference.detect import describe_detections, draw_detections
from dbnet_mm.inference.inferencer import PhraseInferencer, as_detections
from dbnet_mm.models.structures import Regions
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.images import ImageError, read_image

if TYPE_CHECKING:
    from dbnet_mm.search.index import PhraseIndex

MAX_UPLOAD_MB = 30
_MAX_PHRASES = 200
_MAX_BOXES = 50  # a phrase
_SHOWN_SIDE = 1280
_HITS = 24


@dataclass(frozen=True, eq=False)
class EncodedPhoto:
    """What a visitor's session keeps: the regions, and a picture small enough to redraw at once."""

    regions: Regions
    picture: np.ndarray
    scale: float


def _exclusive(method: Callable) -> Callable:
    """Gradio runs events in threads, and the model's phrase cache serves one at a time."""

    @wraps(method)
    def locked(self: "Page", *arguments: Any) -> Any:
        with self.lock:
            return method(self, *arguments)

    return locked


class Page:
    """The page's actions. Messages go to text boxes, since Gradio's pop-ups render HTML."""

    def __init__(self, inferencer: PhraseInferencer, index: "PhraseIndex | None" = None) -> None:
        self.inferencer, self.index = inferencer, index
        self.lock = threading.RLock()

    @_exclusive
    def load(self, path: str | None, text: str, threshold: float) -> tuple:
        """Encodes the photo. Returns it, then what :meth:`show` returns."""
        photo = None
        if path is not None:
            try:
                pixels = read_image(path)
            except ImageError as error:
                return None, None, f"The photo is {error.cause}."
            picture = Image.fromarray(pixels)
            picture.thumbnail((_SHOWN_SIDE, _SHOWN_SIDE))
            regions = self.inferencer.encode_pixels([pixels])
            photo = EncodedPhoto(regions, np.array(picture), picture.width / pixels.shape[1])
        return photo, *self.show(photo, text, threshold)

    @_exclusive
    def show(self, photo: EncodedPhoto | None, text: str, threshold: float) -> tuple:
        if photo is None:
            return None, "Drop in a photo."
        phrases = [line.strip() for line in (text or "").splitlines() if line.strip()]
        if not 0 < len(phrases) <= _MAX_PHRASES:
            return photo.picture, f"Type 1 to {_MAX_PHRASES} phrases, one a line."
        try:
            classifiers = self.inferencer.encode_phrases(phrases)
            selections = self.inferencer.select(photo.regions, classifiers, threshold, _MAX_BOXES)
        except InputError as error:
            return photo.picture, str(error)
        found = as_detections(photo.regions, selections, phrases)[0]
        scaled: list = [{**d, "box": [v * photo.scale for v in d["box"]]} for d in found]
        listing = "\n".join(describe_detections(found)) or "Nothing scores above the threshold."
        return draw_detections(photo.picture, scaled), listing

    @_exclusive
    def search(self, phrase: str) -> tuple[list, str]:
        from dbnet_mm.search.report import draw_hit

        assert self.index is not None
        try:
            hits = self.index.search(phrase, _HITS)
        except InputError as error:
            return [], str(error)
        # Drawn copies go to the browser, so the server never serves a path of the collection.
        captions = [f"{hit['score']:.2f} {os.path.basename(hit['image'])}" for hit in hits]
        pictures = [draw_hit(hit, phrase, side=640) for hit in hits]
        return list(zip(pictures, captions, strict=True)), f"The best {len(hits)} for: {phrase}"


def _detect_tab(page: Page) -> None:
    photo = gr.State()
    with gr.Row():
        with gr.Column():
            upload = gr.Image(
                label="Photo", type="filepath", image_mode=None, sources=["upload"], height=320
            )
            text = gr.Textbox(label="Phrases, one a line", lines=3, placeholder="a dog with a ball")
            start = round(page.inferencer.threshold, 3)
            threshold = gr.Slider(0, 1, start, step=0.001, label="Threshold")
        with gr.Column():
            picture = gr.Image(
                label="Result", interactive=False, format="jpeg", buttons=["download"]
            )
            listing = gr.Textbox(label="Found", interactive=False, max_lines=12)
    upload.change(page.load, [upload, text, threshold], [photo, picture, listing])
    gr.on(
        [text.change, threshold.change, photo.change],
        page.show,
        [photo, text, threshold],
        [picture, listing],
        trigger_mode="always_last",
        show_progress="hidden",
    )


def _search_tab(page: Page) -> None:
    phrase = gr.Textbox(label="Search for", placeholder="a child in a red coat", submit_btn=True)
    status = gr.Textbox(label="Status", interactive=False)
    gallery = gr.Gallery(label="Best photos", columns=4, object_fit="contain", format="jpeg")
    phrase.submit(page.search, phrase, [gallery, status])


def serve(page: Page, host: str = "127.0.0.1", port: int = 7860, block: bool = True) -> gr.Blocks:
    os.environ.setdefault("GRADIO_ANALYTICS_ENABLED", "False")
    with gr.Blocks(title="dbnet_mm", analytics_enabled=False, delete_cache=(600, 3600)) as blocks:
        with gr.Tab("Detect"):
            _detect_tab(page)
        if page.index is not None:
            with gr.Tab("Search"):
                _search_tab(page)
    blocks.launch(
        server_name=host,
        server_port=port,
        share=False,
        max_file_size=f"{MAX_UPLOAD_MB}mb",
        prevent_thread_lock=not block,
        theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"]),
        footer_links=[],
        ssr_mode=False,
    )
    return blocks
