"""A stream about an image, on a real vision model. Opt-in: CONTRIBUTING.md says how to run it."""

import base64
import io
import os
import shlex
import signal

import pytest
from PIL import Image, ImageDraw, ImageFont

from tests.external.engines import CHAT, engine_pid
from tests.external.real import engine_choice

FLAGS = shlex.split(os.environ.get("TEST_VISION_FLAGS", ""))


@pytest.mark.skipif(not FLAGS, reason="opt-in: set TEST_VISION_FLAGS to the flags that serve a vision model")
@pytest.mark.timeout(1800)
def test_a_stream_about_an_image_survives_a_kill(launch):
    page, file = Image.new("RGB", (512, 384), "white"), io.BytesIO()
    ImageDraw.Draw(page).text((256, 192), "HARBOUR", "black", ImageFont.load_default(72), anchor="mm")
    page.save(file, "PNG")
    image = {"url": "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()}
    content = [
        {"type": "image_url", "image_url": image},
        {"type": "text", "text": "What word is written on this page?"},
    ]
    body = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 48}
    deployment = engine_choice.start(launch, *FLAGS)
    unbroken = deployment.stream(CHAT, **body).read()
    assert "HARBOUR" in unbroken.text.upper()

    for kills, events in enumerate((3, 20), 1):
        pid = engine_pid(deployment, 0)
        stream = deployment.stream(CHAT, **body).read(
            lambda stream, events=events: len(stream.events) >= events
        )
        os.kill(pid, signal.SIGKILL)
        assert stream.read().done and stream.text == unbroken.text
        assert deployment.metric("moves_total", outcome="succeeded") == kills
        deployment.wait_healed(kills, engine_choice.START)
