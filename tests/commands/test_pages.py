"""The reports, opened in headless Chromium. Set CARDCP_SCREENSHOTS to a folder to keep pictures."""

import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

NAMES = ("chromium", "chromium-browser", "google-chrome")
CHROMIUM = os.environ.get("CARDCP_CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), None)
HOSTILE = "<script>alert(1)</script>" + "Größe_" * 12  # wider than a phone, with nowhere to break
SHORT = ["model.prior.epochs=2", "model.diffusion.epochs=1", "n_samples=20"]

pytestmark = [pytest.mark.needs(CHROMIUM or "chromium"), pytest.mark.plots]  # .ci/run installs it

# Each text's size, and its contrast with white by WCAG's formula, which is blind to hue.
TEXTS = """() => [...document.querySelectorAll('body *')]
  .filter(e => [...e.childNodes].some(n => n.nodeType == 3 && n.data.trim()))
  .map(e => {
    const style = getComputedStyle(e);
    const [r, g, b] = style.color.match(/[\\d.]+/g).map(c => ((c / 255 + 0.055) / 1.055) ** 2.4);
    return [parseFloat(style.fontSize), 1.05 / (0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05)];
  })"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"])
        yield chromium.new_context()


def read(browser, path, name):
    """Check the page on a desktop and on a phone, and return its text."""
    page, faults, requests = browser.new_page(), [], []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda fault: faults.append(fault))
    page.on("request", lambda request: requests.append(request.url))
    page.route("http*://**", lambda route: route.abort())
    page.goto(path.as_uri())
    assert not faults and requests == [path.as_uri()]
    for width in (1100, 360):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate("[...document.images].every(i => i.naturalWidth > 0 && i.alt)")
        sizes, contrasts = zip(*page.evaluate(TEXTS), strict=True)
        assert min(sizes) >= 13 and min(contrasts) >= 4.5
        if folder := os.environ.get("CARDCP_SCREENSHOTS"):
            page.add_style_tag(content="html { filter: grayscale(1) }")
            page.screenshot(path=Path(folder, f"{name}-{width}.png"), full_page=True)
    with page:
        return page.inner_text("body")


def test_a_table_of_numbers_and_its_sweep(browser, call, houses, tmp_path):
    houses().rename(columns={"price": HOSTILE}).to_csv(tmp_path / "houses.csv", index=False)
    data = "data=table", "data.path=houses.csv", f"data.target={HOSTILE}"
    call("train", "-m", *data, *SHORT, "model=card,ensemble", "score=density").ok()
    for model in ("card", "ensemble"):
        (path,) = tmp_path.glob(f"runs/table/{model}-*/report.html")
        text = read(browser, path, model)
        assert f"a best guess of {HOSTILE}" in text and "90 of every 100 rows" in text
        assert ("f_φ" in text) == (model == "card")
    call("report").ok()
    assert "cp-density" in read(browser, tmp_path / "runs/report.html", "sweep")


def test_a_verdict_that_passes_and_one_that_fails(browser, call, houses, tmp_path):
    houses(1500).to_csv(tmp_path / "houses.csv", index=False)
    data = "data=table", "data.path=houses.csv", "data.target=price", "data.time=sold"
    call("train", *data, "model=prior", SHORT[0], "method.by=kind", "run=run").ok()
    assert "Coverage holds: " in read(browser, tmp_path / "run/report.html", "passes")[:100]
    later = houses(900, 1).eval("price = price * (1 + (sold > '2021-01-01'))")
    later.assign(sold=later.sold + pd.Timedelta(days=900)).to_csv(tmp_path / "later.csv")
    call("evaluate", "run=run", "input=later.csv").ok()
    text = read(browser, tmp_path / "run/report.html", "fails")
    assert (
        "Coverage fails: " in text[:100] and "Coverage over time" in text.partition("The model")[0]
    )


def test_images(browser, call, draw_images, tmp_path):
    draw_images(tmp_path / "photos", classes=("cat", "<b>dog", "Größe_" * 12), count=12)
    keys = "data=folder", "data.path=photos", "backbone=cnn", "method=ncp", "run=run"
    call("train", *keys, *SHORT).ok()
    text = read(browser, tmp_path / "run/report.html", "images")
    assert "a short list of answers" in text and "<b>dog" in text and "least sure" in text
