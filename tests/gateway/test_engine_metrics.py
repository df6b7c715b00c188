import asyncio
from types import SimpleNamespace

import pytest

from fastdeploy_dp import Config
from fastdeploy_dp.gateway.monitoring.metrics import _page

KEPT = '# TYPE a:num_requests_running gauge\na:num_requests_running{model="prompt"} 1\n'
PAGE = f"# HELP a:prefix_cache_hits Hits\na:prefix_cache_hits 16\n{KEPT}a:prompt_tokens_total 7"


@pytest.mark.parametrize(
    ("engine", "key_file", "shown"),
    [
        ("fastdeploy", "keys", KEPT),
        ("llama", "keys", KEPT),
        ("vllm", "keys", PAGE),
        ("fastdeploy", None, PAGE),
    ],
    ids=["no isolation", "slots", "salt", "one key name"],
)
def test_an_engine_whose_cache_key_names_may_share_shows_no_hits(engine, key_file, shown):
    async def engine_metrics(link):
        return SimpleNamespace(status=200, body=PAGE.encode())

    cfg = Config(engine=engine, api_key_file=key_file)
    backend = SimpleNamespace(cfg=cfg, engine_metrics=engine_metrics)
    assert asyncio.run(_page(SimpleNamespace(cfg=cfg), None, backend)) == shown
