"""A Gradio page for trying a model and searching an index: its layout and its events."""

import html
import os
from pathlib import Path
from typing import Any

import gradio as gr

from dbnet_mm.data.readers.export import WRITERS
from dbnet_mm.web.actions import Found, Page, Shown

MAX_UPLOAD_MB = 30

_CSS = """
#result img, #opened img { max-height: 66vh; }
#result img { cursor: crosshair; }
#found textarea { font-family: var(--font-mono); }
#hits .grid-wrap { max-height: none; }
#hits .grid-container {
    grid-template-columns: repeat(auto-fill, minmax(min(200px, 44%), 1fr));
    grid-template-rows: none; grid-auto-rows: auto;
}
#hits .thumbnail-lg { display: flex; flex-direction: column; aspect-ratio: auto; height: 100%; }
#hits .thumbnail-lg img { height: auto; aspect-ratio: 1; }
#hits .caption-label {
    position: static; max-width: none; border: 0; background: none; opacity: 1;
    white-space: normal; overflow-wrap: anywhere; text-align: center;
}
#hits .thumbnail-item.selected {
    --ring-color: transparent; border-color: var(--border-color-primary);
}
"""
# The slider's number field may be empty or out of range while someone types in it.
_WITH_VALID_THRESHOLD = """(...values) => {
    const typed = parseFloat(values[2]);
    values[2] = Number.isNaN(typed) ? %r : Math.min(Math.max(typed, 0), 1);
    return values;
}"""
_DOWNLOAD = """(file) => {
    if (file) Object.assign(document.createElement("a"),
        {href: file.url, download: file.orig_name}).click();
}"""
_SCROLL_TO_OPENED = """() => setTimeout(
    () => document.getElementById("opened")?.scrollIntoView({behavior: "smooth"}), 100)"""
# An event that comes while an earlier one runs waits, where Gradio would drop it.
_LATEST: dict[str, Any] = {"trigger_mode": "always_last"}


def _heading(page: Page) -> None:
    name = page.inferencer.stored.name
    name = os.path.join(*Path(name).resolve().parts[-2:]) if os.path.exists(name) else name
    gr.HTML(
        "<h1>Find anything you can describe</h1><p>Each phrase becomes a classifier over a photo's "
        f"regions. This page runs dbnet_mm with <b>{html.escape(name)}</b>.</p>",
        padding=False,
    )


class _SearchTab:
    def __init__(self, page: Page) -> None:
        with gr.Row():
            phrase = gr.Textbox(
                label="Search for", placeholder="a child in a red coat", submit_btn=True, scale=2
            )
            not_ = gr.Textbox(label="But not", placeholder="optional", max_lines=1)
        is_lenient = gr.Checkbox(label="Show the nearest photos, however weak", container=False)
        self.status = gr.Textbox(page.search("").message, label="Status", container=False)
        # Gradio's own preview of a gallery cannot be closed when the next search comes.
        with gr.Column(visible=False, elem_id="opened") as self.opened:
            large = gr.Image(label="Hit", show_label=False, buttons=[], interactive=False)
            with gr.Row():
                more = gr.Button("Find more like it", variant="primary", size="md")
                save = gr.DownloadButton("Download this hit", size="md")
                close = gr.Button("Close", size="md")
        self.gallery = gr.Gallery(
            label="Best photos",
            show_label=False,
            object_fit="contain",
            allow_preview=False,
            buttons=[],
            interactive=False,
            elem_id="hits",
        )
        self.found, hit = gr.State(Found("")), gr.State()
        # One queue for every kind of search, so that the answers come in the order of the asking.
        self.event: dict[str, Any] = _LATEST | {
            "concurrency_id": "search",
            "show_progress_on": self.gallery,
        }
        self.outputs = [self.status, self.gallery, self.found, self.opened]

        def search(*typed: Any) -> dict:
            return self.display(page.search(*typed))

        def open_hit(found: Found, click: gr.SelectData) -> Any:
            if click.index >= len(found.hits) or not found.pictures[click.index][0].exists():
                return gr.skip()  # a newer search has replaced it
            picture = str(found.pictures[click.index][0])
            return gr.Column(visible=True), picture, picture, found.hits[click.index]

        def search_like(chosen: Any) -> dict:
            return self.display(page.search_like_hit(chosen))

        triggers = [phrase.submit, not_.submit, is_lenient.input]
        gr.on(triggers, search, [phrase, not_, is_lenient], self.outputs, **self.event)
        opening = self.gallery.select(
            open_hit, self.found, [self.opened, large, save, hit], **_LATEST
        )
        opening.then(None, js=_SCROLL_TO_OPENED)
        more.click(search_like, hit, self.outputs, **self.event)
        close.click(lambda: gr.Column(visible=False), None, self.opened)

    def display(self, found: Found) -> dict:
        values = found.message, list(found.pictures), found, gr.Column(visible=False)
        return dict(zip(self.outputs, values, strict=True))


class _DetectTab:
    def __init__(self, page: Page) -> None:
        self.page, start = page, round(page.inferencer.threshold, 3)
        with gr.Row():
            with gr.Column(scale=2):
                # A file and not an image, which Gradio would open before we could explain a fault.
                upload = gr.File(label="Photo", height=150)
                sample = gr.Button("Try a sample", size="sm")
                text = gr.Textbox(
                    label="Phrases, one a line",
                    lines=3,
                    max_lines=6,
                    placeholder="a dog with a ball",
                )
                self.threshold = gr.Slider(0, 1, start, step=0.001, label="Threshold")
                self.listing = gr.Textbox(
                    page.show(None, "", start).message, label="Found", max_lines=7, elem_id="found"
                )
            with gr.Column(scale=3):
                self.picture = gr.Image(
                    label="Result",
                    show_label=False,
                    buttons=[],
                    interactive=False,
                    elem_id="result",
                )
                with gr.Column(visible=False) as self.actions:
                    gr.Markdown("Click a box to find more like it.")
                    with gr.Row(equal_height=True):
                        self.save = gr.DownloadButton("Download picture", size="md")
                        save_labels = gr.Button("Download labels", size="md")
                        format = gr.Dropdown(list(WRITERS), label="Format", container=False)
        path, self.shown, archive = gr.State(), gr.State(Shown("")), gr.File(visible="hidden")
        self.outputs = [self.shown, self.listing, self.picture, self.save, self.actions]
        self.valid_threshold = _WITH_VALID_THRESHOLD % start

        def show(*typed: Any) -> dict:
            return self.display(page.show(*typed))

        def labels(*typed: Any) -> str | None:
            return str(page.labels(*typed)) if typed[0] else None

        sample.click(page.sample, None, [upload, text])
        upload.change(lambda file: file and str(file), upload, path, **_LATEST)
        typed = [path, text, self.threshold]
        gr.on(
            [path.change, text.change, self.threshold.change],
            show,
            typed,
            self.outputs,
            js=self.valid_threshold,
            show_progress="minimal",
            show_progress_on=self.listing,
            **_LATEST,
        )
        zipped = save_labels.click(labels, [*typed, format], archive, js=self.valid_threshold)
        zipped.success(None, archive, js=_DOWNLOAD)

    def display(self, shown: Shown) -> dict:
        picture = shown.picture and str(shown.picture)
        values = shown, shown.message, picture, picture, gr.Column(visible=bool(shown.found))
        return dict(zip(self.outputs, values, strict=True))

    def search_photo_on_click(self) -> None:
        def show_like(shown: Shown, click: gr.SelectData) -> Any:
            example = self.page.example_under(shown, *click.index)
            return self.display(self.page.show_like(shown, example)) if example else gr.skip()

        self.picture.select(show_like, self.shown, self.outputs, show_progress="hidden")

    def search_index_on_click(self, tabs: gr.Tabs, search: _SearchTab) -> None:
        def search_like(shown: Shown, click: gr.SelectData) -> Any:
            if (example := self.page.example_under(shown, *click.index)) is None:
                return gr.skip()
            hits = search.display(self.page.search_like_box(example))
            return hits | {tabs: gr.Tabs(selected="search")}

        event: dict[str, Any] = search.event | {"show_progress_on": self.picture}
        self.picture.select(search_like, self.shown, [*search.outputs, tabs], **event)


def serve(page: Page, host: str = "127.0.0.1", port: int = 7860, block: bool = True) -> gr.Blocks:
    os.environ.setdefault("GRADIO_ANALYTICS_ENABLED", "False")
    with gr.Blocks(title="dbnet_mm", analytics_enabled=False, delete_cache=(600, 3600)) as blocks:
        _heading(page)
        if page.index is None:
            _DetectTab(page).search_photo_on_click()
        else:
            with gr.Tabs() as tabs:
                with gr.Tab("Detect", id="detect"):
                    detect = _DetectTab(page)
                with gr.Tab("Search", id="search"):
                    detect.search_index_on_click(tabs, _SearchTab(page))
    blocks.launch(
        server_name=host,
        server_port=port,
        share=False,
        max_file_size=f"{MAX_UPLOAD_MB}mb",
        prevent_thread_lock=True,
        quiet=True,  # its greeting advises an option that we do not offer
        theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"]),
        css=_CSS,
        footer_links=[],
        ssr_mode=False,
    )
    print(f"The page is at {blocks.local_url}", flush=True)
    if block:
        blocks.block_thread()
    return blocks
