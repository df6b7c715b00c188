"""Reads the API keys and the TLS certificate, and refuses settings that would leave the API open.

The launcher does so, and passes them to its API servers.
"""

import hashlib
import ipaddress
import os
import re
import ssl
from dataclasses import dataclass, field, replace

from fastdeploy_dp.config import values
from fastdeploy_dp.config.settings import Config, flag
from fastdeploy_dp.errors import ConfigError

DEFAULT_KEY_NAME = "default"  # of --api-key, and of each key in the file that has no name
ADMIN_KEY_NAME = "(admin)"  # of the requests on --admin-port, if any key is set. No key file can have it
_TLS_NEEDS = {"ssl_keyfile": "ssl_certfile", "ssl_cert_reqs": "ssl_ca_certs", "ssl_ca_certs": "ssl_certfile"}
_KEY_NAME = re.compile(r"[\w.@-]{1,64}")
_COMMENT = re.compile(r"(^|\s)#.*")
# Two words whose second begins with "#" could be a key and a comment, or a name and a key.
_COMMENT_OR_KEY = re.compile(r"[^\s#]\S*\s+#\S+")
_NAME_AND_GENERATED_KEY = re.compile(r"[^\s\d#]+\s+#(?=\S*\d)\S{15,}")
_KEY_BEFORE_NAME = re.compile(r"(?=\S*\d)\S{24,}\s+\S{1,15}")
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)


@dataclass(frozen=True)
class Credentials:
    key_names: dict[str, str] = field(default_factory=dict, repr=False)  # by the key's digest
    pem: str = field(default="", repr=False)  # the certificate chain and its private key; empty without TLS
    client_authorities: str = field(default="", repr=False)  # in PEM form
    verify_mode: int = ssl.CERT_NONE.value
    ciphers: str | None = None

    def name_of(self, key: bytes) -> str | None:
        """None if the key is wrong. It compares digests, so its timing reveals nothing about a key."""
        return self.key_names.get(_digest(key))

    @property
    def fingerprint(self) -> str | None:
        """The SHA-256 of the server's own certificate, in hex."""
        found = _CERTIFICATE.search(self.pem)
        return _digest(ssl.PEM_cert_to_DER_cert(found[0])) if found else None

    def trusts_all_clients_of(self, earlier: "Credentials") -> bool:
        ours, theirs = (set(_CERTIFICATE.findall(each.client_authorities)) for each in (self, earlier))
        return ours >= theirs

    def tls_context(self) -> ssl.SSLContext:
        """Raises ssl.SSLError."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        with open(os.memfd_create("pem"), "w") as file:  # OpenSSL reads only from a path
            print(self.pem, file=file, flush=True)
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password=lambda: "")
        if self.client_authorities:
            context.load_verify_locations(cadata="\n".join(_CERTIFICATE.findall(self.client_authorities)))
        context.verify_mode = ssl.VerifyMode(self.verify_mode)
        if self.ciphers:
            context.set_ciphers(self.ciphers)
        return context


def is_loopback(host: str) -> bool:
    """Whether an address or a name can only mean this machine. DNS is not asked, as its answer may change."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().removesuffix(".").rpartition(".")[2] == "localhost"


def check_access(cfg: Config) -> None:
    """Raises ConfigError if other machines could use the API without authentication. It reads no file."""
    authenticates = cfg.api_key or cfg.api_key_file or cfg.ssl_cert_reqs == ssl.CERT_REQUIRED
    serves_api = cfg.node_rank == 0 or cfg.serve_api
    if serves_api and not (authenticates or cfg.no_auth or is_loopback(cfg.host)):
        raise ConfigError(
            f"without a key, anyone who can reach {cfg.host} could use the API; set FD_DP_API_KEY, for "
            "example from `openssl rand -hex 32`, or pass --no-auth if a gateway in front authenticates"
        )
    if cfg.admin_port and cfg.admin_port in (cfg.ports or (cfg.port,)):
        raise ConfigError(f"--admin-port {cfg.admin_port} is also the public port; choose another")
    if cfg.admin_port is not None and not (cfg.admin_key or cfg.no_auth or is_loopback(cfg.admin_host)):
        raise ConfigError(
            f"without a key, anyone who can reach {cfg.admin_host} could replace the weights; "
            "set FD_DP_ADMIN_KEY, or pass --no-auth if only trainers can reach --admin-port"
        )


def check_reload(old: Credentials, new: Credentials) -> None:
    """Raises ConfigError for the changes that an empty or half-written file would make."""
    if old.key_names and not new.key_names:
        raise ConfigError(
            "nothing was changed: no API key would be left, and a reload never turns authentication off; "
            "check that the config file is whole"
        )
    added = new.key_names.keys() - old.key_names.keys()
    for name in sorted({*old.key_names.values()}):
        if any(_digest(name[:length].encode()) in added for length in range(1, len(name) + 1)):
            raise ConfigError(
                f"nothing was changed: the key name {name}, or its beginning, would become a key; "
                "check that the key file is whole"
            )


def read_credentials(cfg: Config) -> Credentials:
    """Raises ConfigError, which never quotes a file."""
    check_access(cfg)
    keys = [(DEFAULT_KEY_NAME, key) for key in (cfg.api_key, *cfg.more_api_keys) if key]
    key_names: dict[str, str] = {}
    for name, key in [*keys, *_keys_in_file(cfg)]:
        if (other := key_names.setdefault(_digest(key.encode()), name)) != name:
            raise ConfigError(f"--api-key-file: {other} and {name} have the same key; give each its own")
    for name, needed in _TLS_NEEDS.items():
        if getattr(cfg, name) and not getattr(cfg, needed):
            raise ConfigError(f"{flag(name)} needs {flag(needed)}; add that, or drop both")
    pem = "\n".join(_read(cfg, name) for name in ("ssl_certfile", "ssl_keyfile") if getattr(cfg, name))
    credentials = Credentials(key_names, pem)
    if not cfg.ssl_certfile:
        return credentials
    _check_certificate(credentials)
    authorities = _read(cfg, "ssl_ca_certs") if cfg.ssl_ca_certs else ""
    for name, change, expected in (
        ("ssl_ca_certs", {"client_authorities": authorities}, "a file of certificates in PEM form"),
        ("ssl_ciphers", {"ciphers": cfg.ssl_ciphers}, "names that `openssl ciphers` lists"),
    ):
        try:
            (credentials := replace(credentials, **change)).tls_context()
        except (ssl.SSLError, ValueError):
            raise ConfigError(f"{flag(name)}: expected {expected}") from None
    return replace(credentials, verify_mode=cfg.ssl_cert_reqs)


def _keys_in_file(cfg: Config) -> list[tuple[str, str]]:
    if not cfg.api_key_file:
        return []
    entries = {
        where: entry
        for number, line in enumerate(_read(cfg, "api_key_file").splitlines(), 1)
        if (entry := _name_and_key(line.strip(), where := f"{cfg.api_key_file}, line {number}"))
    }
    if not entries:
        raise ConfigError(f"--api-key-file: {cfg.api_key_file} holds no key; add one")
    names = {name for name, _ in entries.values()}
    for where, (_, key) in entries.items():
        if key in names:
            raise ConfigError(f"{where}: this key is also a key's name, which logs show; is the line whole?")
    return list(entries.values())


def _name_and_key(line: str, where: str) -> tuple[str, str] | None:
    """Refuses a line that could be misread, since that would log a key and admit a word that is no secret."""
    if not _NAME_AND_GENERATED_KEY.fullmatch(line):
        if _COMMENT_OR_KEY.fullmatch(line):
            raise ConfigError(
                f'{where}: the word after "#" could be a comment or a key; put a space after the "#" of a '
                'comment, or use a key that does not begin with "#"'
            )
        line = _COMMENT.sub("", line).strip()
    if not line:
        return None
    *name, key = line.split()
    if (name and not _KEY_NAME.fullmatch(" ".join(name))) or _KEY_BEFORE_NAME.fullmatch(line):
        raise ConfigError(
            f"{where}: expected KEY or NAME KEY, in that order, with up to 64 letters, digits or ._@- as NAME"
        )
    return name[0] if name else DEFAULT_KEY_NAME, values.checked(where, values.token, key)


def _check_certificate(credentials: Credentials) -> None:
    try:
        credentials.tls_context()
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise ConfigError("the key in --ssl-keyfile is not that of --ssl-certfile; renew both") from None
        raise ConfigError(
            "--ssl-certfile and --ssl-keyfile must hold a certificate and its private key, in PEM form and "
            "without a passphrase; check both files"
        ) from None


def _read(cfg: Config, setting: str) -> str:
    return values.read_text_file(flag(setting), getattr(cfg, setting))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
