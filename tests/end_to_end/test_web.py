"""The page, in headless Chromium."""

import json
import os
import re
import shutil
import socket
import threading
import zipfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from helpers import plain_iou
from PIL import Image

from dbnet_mm import PhraseIndex

pytestmark = pytest.mark.browser
playwright = pytest.importorskip("playwright.sync_api")
pytest.importorskip("gradio")
expect = playwright.expect
expect.set_options(timeout=30_000)

MARKUP = "<img src=x onerror=alert(1)>"


@contextmanager
def served(finder, index=None):
    from dbnet_mm.web.actions import Page
    from dbnet_mm.web.page import serve

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    blocks = serve(Page(finder, index), port=port, block=False)
    assert blocks.server_name == "127.0.0.1" and not blocks.analytics_enabled
    yield f"http://127.0.0.1:{port}"
    blocks.close()


@pytest.fixture(scope="module")
def index(finder, scenes, tmp_path_factory):
    """Each name is in both years."""
    root = tmp_path_factory.mktemp("collection")
    for number, file in enumerate(sorted((scenes / "images").iterdir())):
        (folder := root / "photos" / str(2023 + number % 2)).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder / f"{MARKUP}{number // 2}.png")
    index = PhraseIndex(root / "index", finder)
    index.update(root / "photos")
    return index


@pytest.fixture(scope="module")
def site(finder, index):
    with served(finder, index) as address:
        yield address


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=["--disable-quic"])


class Visitor:
    def __init__(self, browser, site):
        self.page = page = browser.new_page(viewport={"width": 1200, "height": 850})
        page.route(lambda url: not url.startswith((site, "blob:")), lambda route: route.abort())
        page.goto(site)
        self.phrases, self.found = (
            page.get_by_label("Phrases, one a line"),
            page.get_by_label("Found"),
        )
        self.threshold = page.get_by_label("number input for Threshold")
        self.result, self.captions = page.locator("#result img"), page.locator(".caption-label")
        self.status = page.get_by_label("Status")

    def upload(self, path):
        self.page.locator("input[type=file]").first.set_input_files(path)

    def remove_photo(self):
        self.page.get_by_label("Clear").first.click()

    def reads(self, pattern):
        expect(self.found).to_have_value(re.compile(pattern))

    def click_photo(self, x, y):
        """At shares of the picture, which is drawn inside its element."""
        expect(self.result).to_have_js_property("complete", True)
        box, shape = (
            self.result.bounding_box(),
            self.result.evaluate("i => [i.naturalWidth, i.naturalHeight]"),
        )
        scale = min(box["width"] / shape[0], box["height"] / shape[1])
        x, y = (x - 0.5) * shape[0] * scale, (y - 0.5) * shape[1] * scale
        self.result.click(position={"x": box["width"] / 2 + x, "y": box["height"] / 2 + y})

    def search(self, phrase):
        self.page.get_by_role("tab", name="Search").click()
        self.page.get_by_label("Search for").fill(phrase)
        self.page.get_by_label("Search for").press("Enter")

    def download(self, name):
        with self.page.expect_download() as started:
            self.page.get_by_text(name).click()
        return started.value

    def shoot(self, name):
        if folder := os.environ.get("DBNET_MM_SCREENSHOTS"):
            self.page.wait_for_timeout(1000)
            self.page.screenshot(path=Path(folder) / name)


@pytest.fixture
def visitor(browser, site, two_shapes, capfd):
    two_shapes.save("photo.png")
    visitor = Visitor(browser, site)
    yield visitor
    expect(visitor.page.locator(".toast-body, .error")).to_have_count(0)
    visitor.page.close()
    assert "Traceback" not in capfd.readouterr().err


def held(monkeypatch, owner, method):
    """Make a method wait. Gives the events that it has begun, and that lets it go on."""
    begun, release, original = threading.Event(), threading.Event(), getattr(owner, method)

    def waiting(*arguments, **keywords):
        begun.set()
        release.wait(60)
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, method, waiting)
    return begun, release


def wait_for(visitor, event):
    for _ in range(300):  # the browser's requests pass only while Playwright runs
        if event.is_set():
            return
        visitor.page.wait_for_timeout(100)
    pytest.fail("the server was not asked")


def test_each_phrase_gets_its_answer(visitor, finder, monkeypatch):
    encoded, encode = [], finder.encode_photos
    monkeypatch.setattr(finder, "encode_photos", lambda p: encoded.append(1) or encode(p))
    visitor.upload(shutil.copy("photo.png", "once.png"))
    visitor.reads("Type 1 to")
    visitor.phrases.fill("a red square\n猫\na green cross\na red square\na blue circle")
    visitor.reads(r"^\d.*a red square\nnot read  '猫': .*\nnot found .*green cross\n.*blue circle$")
    visitor.shoot("detect.png")
    visitor.threshold.fill("0")
    visitor.phrases.fill("<img src=x>")
    visitor.reads("]  <img src=x>$")
    visitor.threshold.fill("")
    visitor.reads("^not found")  # at the model's own threshold
    assert len(encoded) == 1
    expect(visitor.page.locator("img[src=x]")).to_have_count(0)


def test_bad_files_get_a_sentence(visitor):
    cut = Path("photo.png").read_bytes()[:200]
    for name, content, sentence in (
        ("text.jpg", b"text", "text.jpg: empty, or not an image"),
        ("empty.png", b"", "empty.png: empty, or not an image"),
        ("cut.png", cut, "cut.png: cannot be decoded"),
    ):
        Path(name).write_bytes(content)
        visitor.upload(name)
        visitor.reads(sentence)
        visitor.remove_photo()
        visitor.reads("Drop in a photo")


def test_a_removed_photo_does_not_come_back(visitor, finder, monkeypatch):
    begun, release = held(monkeypatch, finder, "encode_photos")
    Path("bad.jpg").write_text("text")
    visitor.upload(shutil.copy("photo.png", "removed.png"))
    wait_for(visitor, begun)
    visitor.remove_photo()
    visitor.upload("bad.jpg")
    release.set()
    visitor.phrases.fill("a red square")
    visitor.reads("bad.jpg: empty")
    expect(visitor.result).to_have_count(0)


def test_a_portrait_tiff_shows_beside_its_results(visitor, two_shapes):
    two_shapes.transpose(Image.Transpose.ROTATE_90).save("tall.tif")
    visitor.upload("tall.tif")
    visitor.phrases.fill("a blue circle")
    visitor.reads(r"\]  a blue circle")
    expect(visitor.result).to_have_js_property("naturalHeight", 1280)
    for part in (visitor.result, visitor.found):
        expect(part).to_be_in_viewport(ratio=1)
    expect(visitor.page.locator("#result").get_by_text("Result")).not_to_be_visible()


def test_downloads_are_named_after_the_photo(visitor):
    visitor.upload("photo.png")
    visitor.phrases.fill("a red square")
    visitor.reads(r"\]  a red square")
    assert visitor.download("Download picture").suggested_filename == "photo_detections.jpg"
    labels = visitor.download("Download labels")
    assert labels.suggested_filename == "photo_detections_coco.zip"
    with zipfile.ZipFile(labels.path()) as archive:
        [name] = [name for name in archive.namelist() if name.endswith(".json")]
        [(x, y, width, height)] = [a["bbox"] for a in json.loads(archive.read(name))["annotations"]]
    assert plain_iou([x, y, x + width, y + height], [10, 12, 44, 46]) > 0.7


def test_with_no_index_a_click_looks_in_the_photo(browser, finder, two_shapes):
    two_shapes.paste(two_shapes.crop((10, 12, 44, 46)), (14, 58))
    two_shapes.save("twins.png")
    with served(finder) as address:
        visitor = Visitor(browser, address)
        expect(visitor.page.get_by_role("heading")).to_have_text("Find anything you can describe")
        visitor.page.get_by_text("Try a sample").click()
        visitor.reads("a dog$")
        visitor.remove_photo()
        visitor.upload("twins.png")
        visitor.phrases.fill("a red square")
        visitor.reads(r"\]  a red square\n.*\]  a red square$")
        visitor.click_photo(0.2, 0.3)
        visitor.reads(r"^More like.*(\n.*\[1\d, .*like it){2}$")
        visitor.page.close()


def test_a_click_on_a_box_or_a_hit_finds_more(visitor):
    visitor.upload("photo.png")
    visitor.phrases.fill("a blue circle")
    visitor.reads(r"\]  a blue circle")
    visitor.click_photo(0.77, 0.7)
    expect(visitor.status).to_have_value("The best 24 for the box that you clicked.")
    visitor.captions.nth(1).click()
    visitor.shoot("opened.png")
    visitor.page.get_by_text("Find more like it", exact=True).click()
    expect(visitor.status).to_have_value(re.compile("The best 24 for the box in <img"))
    expect(visitor.page.locator("#opened img")).not_to_be_visible()


def test_a_new_search_shows_its_own_hits(visitor, index, monkeypatch):
    visitor.search("")
    expect(visitor.status).to_have_value("Type what to look for.")
    visitor.search("a red circle")
    visitor.captions.nth(1).click()
    expect(visitor.page.locator("#opened img")).to_be_visible()
    expect(visitor.page.get_by_label("Share")).to_have_count(0)
    begun, release = held(monkeypatch, index, "search")
    visitor.search("a green cross")
    wait_for(visitor, begun)
    visitor.search("a blue square")
    release.set()
    expect(visitor.status).to_have_value(re.compile("for “a blue square”"))
    expect(visitor.page.locator("#opened img")).not_to_be_visible()
    expect(visitor.captions).to_have_count(len(index.search("a blue square")))


def test_a_narrow_window_shows_every_hit_with_its_name(visitor):
    visitor.page.set_viewport_size({"width": 390, "height": 800})
    visitor.search("a red circle")
    visitor.page.get_by_label("Show the nearest").check()
    expect(visitor.captions).to_have_count(24)
    visitor.shoot("narrow.png")
    names = [text.split(maxsplit=1)[1] for text in visitor.captions.all_inner_texts()]
    assert len(set(names)) == 24 and any(name.startswith("2024/" + MARKUP) for name in names)
    is_whole = "e => e.getBoundingClientRect().right <= 390 && e.scrollWidth <= e.clientWidth"
    assert all(caption.evaluate(is_whole) for caption in visitor.captions.all())
    expect(visitor.page.locator("img[src=x]")).to_have_count(0)


def test_the_server_keeps_its_files_and_limits_uploads(visitor, site):
    request = visitor.page.request
    assert request.get(f"{site}/gradio_api/file={Path('photo.png').resolve()}").status == 403
    large = {"name": "large.png", "mimeType": "image/png", "buffer": bytes(31 << 20)}
    assert request.post(f"{site}/gradio_api/upload", multipart={"files": large}).status == 413
