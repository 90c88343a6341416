"""The page of `tenon compare --html`, in Chromium."""

import html
import json
import re
import shutil
import subprocess

import numpy as np
import pytest

from support import as_model

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
NAMES = ['"a"\\', "</script><img src=x onerror=alert(1)>", "../../<!--b", "é\x1b[31m&amp;"]

# Uses the page as a reader would, and leaves what it saw in the document.
VISIT = """<script>
const find = query => [...document.querySelectorAll(query)];
const listed = () => find("#rows tr").map(row => row.cells[0].textContent);
const shown = () => find("#detail h2")[0].textContent;
const shades = () => new Set(find("#map rect").map(cell => cell.getAttribute("fill"))).size;
const seen = {title: find("h1")[0].textContent, all: listed(), first: shown(), shades: shades() > 1,
              cells: find("#map rect").length, bars: find("#values rect").length,
              images: find("img").length, wide: document.documentElement.scrollWidth > innerWidth};
find("#rows tr")[0].click();
seen.clicked = [shown(), shades()];
find("#graph circle").at(-1).dispatchEvent(new Event("click"));
seen.marked = shown();
find("#differing")[0].click();
seen.differing = listed();
find("#search")[0].value = "<!--B";
find("#search")[0].dispatchEvent(new Event("input"));
seen.searched = listed();
document.body.appendChild(document.createElement("output")).textContent = JSON.stringify(seen);
</script>"""


def awkward_model(shift):
    text = """g (float[6, 8] x) => (float[6, 8] y) {
        a = Exp(x)  b = Add(a, shift)  c = Neg(b)  d = Abs(c)  y = Mul(d, d)
    }"""
    model = as_model(text, constants={"shift": shift})
    for node, reader, name in zip(model.graph.node, model.graph.node[1:], NAMES, strict=False):
        reader.input[:] = [name if old == node.output[0] else old for old in reader.input]
        node.name = node.output[0] = name
    return model


@pytest.fixture
def reports(reference, tmp_path):
    saved, shift = tmp_path / "saved.npz", np.zeros(8, np.float32)
    reference.tenon("run", reference.save(awkward_model(shift)), "--tap", "all", "-o", saved)
    shift[3] = 0.5
    flags = ["--against", saved, "--html", tmp_path / "page.html", "--json", tmp_path / "page.json"]
    result = reference.tenon("compare", reference.save(awkward_model(shift)), *flags, status=1)
    assert "\x1b" not in result.stdout
    return tmp_path / "page.html", tmp_path / "page.json"


def test_names_stay_text_in_json(reports):
    findings = json.loads(reports[1].read_text())
    assert findings["node"] == NAMES[1]
    assert [tensor["name"] for tensor in findings["tensors"]] == [*NAMES, "y"]
    assert not re.search(r"https?:|\bhref=", reports[0].read_text())


@pytest.mark.skipif(not BROWSER, reason="Chromium is not installed")
def test_in_a_browser(reports, tmp_path):
    page = reports[0]
    page.write_text(page.read_text().replace("</body>", VISIT + "</body>"))
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", "--window-size=1200,900", "--dump-dom"]
    document = subprocess.run(
        [BROWSER, *flags, page.as_uri()], capture_output=True, text=True, timeout=120, check=True
    ).stdout
    assert json.loads(html.unescape(re.search("<output>(.*)</output>", document)[1])) == {
        "title": f"Fail at node {NAMES[1]} (Add)",
        "all": [*NAMES, "y"],
        "first": NAMES[1],
        "shades": True,
        "cells": 48,
        "bars": 80,
        "images": 0,
        "wide": False,
        "clicked": [NAMES[0], 1],
        "marked": "y",
        "differing": [*NAMES[1:], "y"],
        "searched": [NAMES[2]],
    }
