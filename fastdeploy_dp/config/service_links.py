"""Recognizes the variables that Kubernetes sets in a pod for each Service of its namespace.

A Service named `vllm` gives VLLM_PORT=tcp://10.0.0.1:8000, and one named `fd-dp` gives FD_DP_PORT. These say
where that Service is. They are not settings, although they have the names of settings.
"""

import re
from collections.abc import Mapping

_LINK = re.compile(r"(?P<service>\w+)_PORT=(tcp|udp|sctp)://")
_COMPANION = re.compile(r"(?P<service>\w+?)_(SERVICE_(HOST|PORT(_\w+)?)|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?)")


def service_links(environ: Mapping[str, str]) -> list[str]:
    """The names of the variables of the form NAME_PORT=tcp://HOST:PORT."""
    return sorted(name for name, value in environ.items() if _LINK.match(f"{name}={value}"))


def without_service_links(environ: Mapping[str, str]) -> dict[str, str]:
    """Leaves out each link, and the variables that come with it, such as NAME_SERVICE_HOST."""
    links = service_links(environ)

    def is_from_kubernetes(name: str) -> bool:
        companion = _COMPANION.fullmatch(name)
        return (f"{companion['service']}_PORT" if companion else name) in links

    return {name: value for name, value in environ.items() if not is_from_kubernetes(name)}
