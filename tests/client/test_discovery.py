import socket
from types import SimpleNamespace

import pytest

from fastdeploy_dp import ConfigError
from fastdeploy_dp.client.admin import resolve_url
from fastdeploy_dp.ipc.addresses import base_url


@pytest.fixture(autouse=True)
def one_network_card(monkeypatch):
    card = [SimpleNamespace(family=socket.AF_INET, address="192.0.2.7")]
    monkeypatch.setattr("psutil.net_if_addrs", lambda: {"eth0": card})


@pytest.mark.parametrize(
    ("url", "bound", "reaches"),
    [
        ("http://127.0.0.1:8000", "127.0.0.1", True),
        ("http://localhost:8000/v1/", "127.0.0.1", True),
        ("LOCALHOST:8001", "127.0.0.1", True),
        ("http://[::1]:8000", "::1", True),
        ("http://127.0.0.1:8002", "127.0.0.1", False),
        ("http://127.0.0.1", "127.0.0.1", False),
        ("http://192.0.2.7:8000", "127.0.0.1", False),
        ("http://127.0.0.1:8000", "0.0.0.0", True),
        ("http://0.0.0.0:8000", "0.0.0.0", True),
        ("http://192.0.2.7:8000", "0.0.0.0", True),
        ("http://192.0.2.7:8000", "::", True),
        ("http://192.0.2.8:8000", "0.0.0.0", False),
        ("http://[::1]:8000", "0.0.0.0", False),
    ],
)
def test_which_listener_a_url_means(url, bound, reaches):
    assert resolve_url(url).reaches(bound, [8000, 8001]) == reaches


@pytest.mark.parametrize(
    "url", ["http://", "localhost:port", "localhost:99999", "ftp://localhost", "http://[::1"]
)
def test_a_malformed_url_is_refused(url):
    with pytest.raises(ConfigError, match="--url: expected"):
        resolve_url(url)


def test_a_wildcard_is_reached_over_loopback():
    urls = [base_url(host, 1) for host in ("0.0.0.0", "::", "192.0.2.7")]
    assert urls == ["http://127.0.0.1:1", "http://[::1]:1", "http://192.0.2.7:1"]
