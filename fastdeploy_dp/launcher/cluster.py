"""Works out a launcher's part when several make one endpoint."""

import errno
import ipaddress
import socket
from dataclasses import dataclass, replace
from pathlib import Path

from fastdeploy_dp.config.settings import Config, parse_setting
from fastdeploy_dp.config.values import split_address
from fastdeploy_dp.errors import ConfigError, StartupError
from fastdeploy_dp.ipc.wire import tcp_address

REPORT_INTERVAL = 0.2
SILENCE_LIMIT = 3.0  # after which the other side counts as gone


@dataclass(frozen=True)
class Cluster:
    address: str  # of the head, as ZMQ writes it
    listener: socket.socket | None  # held by the head alone


def find_place(cfg: Config) -> tuple[Config, Cluster | None]:
    """The launcher that can bind `--head` is the head, and any other joins it.

    Returns the config with its secret read and its own address resolved. Raises ConfigError or StartupError.
    """
    cfg = replace(cfg, cluster_secret=_read_secret(cfg))
    if not cfg.head:
        if cfg.advertise_host:
            raise ConfigError("--advertise-host is for launchers that join one another; add --head")
        return cfg, None
    name, port = split_address(cfg.head)
    family, head = _resolve(name, "--head")
    own = _resolve(cfg.advertise_host, "--advertise-host")[1] if cfg.advertise_host else None
    if not cfg.cluster_secret and not all(ipaddress.ip_address(a).is_loopback for a in (head, own or head)):
        raise ConfigError(
            "launchers beyond loopback need a shared secret; make one with `openssl rand -hex 32`, "
            "and give it to each in FD_DP_CLUSTER_SECRET or --cluster-secret-file"
        )
    listener = None
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as route:
            route.connect((head, port))  # sends nothing, but picks the address that faces the head
            own = own or route.getsockname()[0]
        socket.create_server((own, 0), family=socket.AF_INET6 if ":" in own else socket.AF_INET).close()
    except OSError as error:
        raise StartupError(f"cannot use {own or head}: {error}; check --head and --advertise-host") from None
    try:
        listener = socket.create_server((head, port), family=family)
        listener.setblocking(False)
    except OSError as error:
        if error.errno not in (errno.EADDRINUSE, errno.EADDRNOTAVAIL):
            raise StartupError(f"cannot listen at {cfg.head}: {error}; check --head") from None
    return replace(cfg, advertise_host=own), Cluster(tcp_address(head, port), listener)


def _resolve(name: str, flag: str) -> tuple[socket.AddressFamily, str]:
    try:
        family, *_, address = min(socket.getaddrinfo(name, None), key=lambda entry: entry[0])
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"{flag}: cannot resolve {name}: {error}") from None
    if ipaddress.ip_address(address[0]).is_unspecified:
        raise ConfigError(f"{flag}: other launchers cannot reach {name}; give one of this host's addresses")
    return family, str(address[0])


def _read_secret(cfg: Config) -> str | None:
    if not cfg.cluster_secret_file:
        return cfg.cluster_secret
    try:
        with Path(cfg.cluster_secret_file).expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(4096)
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise ConfigError(f"--cluster-secret-file: cannot read {cfg.cluster_secret_file}: {cause}") from None
    return str(parse_setting("cluster_secret", text, "--cluster-secret-file"))
