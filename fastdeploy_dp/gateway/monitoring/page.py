"""Serves the status page under a policy that lets it run only its own code and reach only this server."""

import base64
import hashlib
import re
from functools import cache
from importlib.resources import files

from starlette.responses import HTMLResponse, Response


@cache
def _page() -> tuple[str, str]:
    html = (files("fastdeploy_dp.gateway.monitoring") / "page.html").read_text(encoding="utf-8")
    policy = "default-src 'none'; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"
    for tag, code in re.findall(r"<(script|style)>(.*?)</\1>", html, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
        policy += f"; {tag}-src 'sha256-{digest}'"
    return html, f"{policy}; frame-ancestors 'none'"


def page_response() -> Response:
    html, policy = _page()
    return HTMLResponse(html, headers={"content-security-policy": policy, "cache-control": "no-cache"})
