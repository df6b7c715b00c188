"""Reads the API keys and the TLS certificate. The launcher does so, and passes them to its API servers."""

import hashlib
import os
import re
import ssl
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from fastdeploy_dp.config import values
from fastdeploy_dp.config.settings import Config, flag
from fastdeploy_dp.errors import ConfigError

DEFAULT_KEY_NAME = "default"  # of --api-key, and of each key in the file that has no name
MAX_FILE_CHARACTERS = 1 << 20
_TLS_NEEDS = {"ssl_keyfile": "ssl_certfile", "ssl_cert_reqs": "ssl_ca_certs", "ssl_ca_certs": "ssl_certfile"}
_KEY_NAME = re.compile(r"[\w.@-]{1,64}")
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


def read_credentials(cfg: Config) -> Credentials:
    """Raises ConfigError, which never quotes a file."""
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


def _keys_in_file(cfg: Config) -> Iterator[tuple[str, str]]:
    if not cfg.api_key_file:
        return
    lines = enumerate(map(str.split, _read(cfg, "api_key_file").splitlines()), 1)
    entries = [(number, words) for number, words in lines if words and not words[0].startswith("#")]
    if not entries:
        raise ConfigError(f"--api-key-file: {cfg.api_key_file} holds no key; add one, or drop the setting")
    for number, (*name, key) in entries:
        where = f"{cfg.api_key_file}, line {number}"
        if name and not _KEY_NAME.fullmatch(" ".join(name)):
            raise ConfigError(
                f"{where}: expected KEY or NAME KEY, with up to 64 letters, digits or ._@- as NAME"
            )
        yield name[0] if name else DEFAULT_KEY_NAME, values.checked(where, values.token, key)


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
    path = getattr(cfg, setting)
    try:
        with Path(path).expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_CHARACTERS + 1)
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise ConfigError(f"{flag(setting)}: cannot read {path}: {cause}; check the file") from None
    if len(text) > MAX_FILE_CHARACTERS:
        raise ConfigError(f"{flag(setting)}: {path} is over 1 MiB; is it the right file?")
    return text


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
