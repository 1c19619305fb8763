"""The page, in headless Chromium."""

import os
import re
import shutil
import socket
from pathlib import Path

import pytest

from dbnet_mm import PhraseIndex

pytestmark = pytest.mark.browser
playwright = pytest.importorskip("playwright.sync_api")
pytest.importorskip("gradio")

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def site(finder, scenes, tmp_path):
    from dbnet_mm.web.page import Page, serve

    photos = shutil.copytree(scenes / "images", tmp_path / "photos")
    for file in list(photos.iterdir()):
        file.rename(photos / f"{MARKUP}{file.name}")
    index = PhraseIndex("index", finder)
    index.update(photos)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    blocks = serve(Page(finder, index), port=port, block=False)
    assert blocks.server_name == "127.0.0.1" and not blocks.analytics_enabled
    yield f"http://127.0.0.1:{port}"
    blocks.close()


@pytest.fixture
def page(site):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=["--disable-quic"])
        page = browser.new_page(viewport={"width": 1200, "height": 850})
        page.route(lambda url: not url.startswith((site, "blob:")), lambda route: route.abort())
        page.goto(site)
        yield page
        browser.close()


def shoot(page, name):
    if folder := os.environ.get("DBNET_MM_SCREENSHOTS"):
        page.wait_for_timeout(1000)
        page.screenshot(path=Path(folder) / name)


def test_the_page(page, site, finder, two_shapes, monkeypatch):
    expect = playwright.expect
    expect.set_options(timeout=30_000)
    encoded, encode = [], finder.encode_pixels
    monkeypatch.setattr(finder, "encode_pixels", lambda p: encoded.append(1) or encode(p))
    two_shapes.save("photo.png")
    phrases, found = page.get_by_label("Phrases, one a line"), page.get_by_label("Found")
    page.locator("input[type=file]").first.set_input_files("photo.png")
    expect(found).to_have_value(re.compile("Type 1 to"))
    phrases.fill("a red square\na blue circle")
    expect(found).to_have_value(re.compile("a red square\n.*a blue circle$"))
    shoot(page, "detect.png")
    phrases.fill("a green cross")
    expect(found).to_have_value("Nothing scores above the threshold.")
    page.get_by_label("number input for Threshold").fill("0")
    phrases.fill(MARKUP)
    expect(found).to_have_value(re.compile(re.escape(MARKUP)))
    assert len(encoded) == 1

    page.get_by_role("tab", name="Search").click()
    page.get_by_label("Search for").fill("a red circle")
    page.keyboard.press("Enter")
    expect(page.get_by_text(MARKUP)).to_have_count(24)
    expect(page.locator("img[src=x]")).to_have_count(0)
    shoot(page, "search.png")

    assert page.request.get(f"{site}/gradio_api/file={Path('photo.png').resolve()}").status == 403
    large = {"name": "large.png", "mimeType": "image/png", "buffer": bytes(31 << 20)}
    assert page.request.post(f"{site}/gradio_api/upload", multipart={"files": large}).status == 413
