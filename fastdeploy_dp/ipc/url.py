"""The URL of a deployment's API."""

from fastdeploy_dp.ipc.addresses import join_address

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def base_url(host: str, port: int) -> str:
    """Where a client on this machine reaches a listener that is bound to `host`."""
    return f"http://{join_address(_LOOPBACK.get(host, host), port)}"
