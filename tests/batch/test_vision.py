"""A folder of pages through a real vision model. Opt-in: CONTRIBUTING.md says how to run it."""

import os
import shlex
import subprocess
import sys

import pytest
from PIL import Image, ImageDraw, ImageFont

from harness.deployment import ROOT
from tests.batch.jobs import read_rows, text_of

FLAGS = shlex.split(os.environ.get("TEST_VISION_FLAGS", ""))
PAGES = {"page1.png": "INVOICE", "page2.jpg": "HARBOUR", "more/page3.tif": "ELEPHANT"}


@pytest.mark.skipif(not FLAGS, reason="opt-in: set TEST_VISION_FLAGS to the flags that serve a vision model")
@pytest.mark.timeout(1800)
def test_each_page_of_a_folder_is_read(tmp_path):
    (tmp_path / "scans/more").mkdir(parents=True)
    for name, word in PAGES.items():
        page = Image.new("RGB", (512, 384), "white")
        ImageDraw.Draw(page).text((256, 192), word, "black", ImageFont.load_default(72), anchor="mm")
        page.save(tmp_path / "scans" / name)
    job = [tmp_path / "scans", "-o", tmp_path / "out.jsonl", "--prompt", "What word is written on this page?"]
    command = [sys.executable, "-m", "fastdeploy_dp.cli", "batch", *job, "--max-tokens", "24"]
    subprocess.run([*command, "--temperature", "0", *FLAGS], cwd=ROOT, check=True)

    texts = {name: text_of(row) for name, row in read_rows(tmp_path / "out.jsonl").items()}
    print(texts)
    seen = {name: [word for word in PAGES.values() if word in text.upper()] for name, text in texts.items()}
    assert seen == {name: [word] for name, word in PAGES.items()}
