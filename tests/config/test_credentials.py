import pytest
import trustme

from fastdeploy_dp import Config, ConfigError
from fastdeploy_dp.config.credentials import read_credentials


def test_a_key_file_may_be_saved_as_users_save_files(tmp_path):
    (file := tmp_path / "keys").write_bytes(
        b"\xef\xbb\xbfalice  one\r\n\r\n# a comment\r\n two \r\nalice\tthree"
    )
    credentials = read_credentials(Config(api_key_file=file, api_key="four"))
    names = [credentials.name_of(key) for key in (b"one", b"two", b"three", b"four", b"alice", b"")]
    assert names == ["alice", "default", "alice", "default", None, None]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"\n# hush\n", "holds no key"),
        (b"a b hush", "line 1: expected KEY or NAME KEY"),
        (b"a hush\nb hush", "a and b have the same key"),
        ("\nhush\u00e9".encode(), "line 2: expected ASCII"),
        ("hush".encode("utf-16"), "not UTF-8"),
        (b"hush\n" * (1 << 19), "over 1 MiB"),
    ],
    ids=["empty", "three words", "shared", "not ASCII", "UTF-16", "huge"],
)
def test_a_bad_key_file_is_refused_without_being_quoted(tmp_path, content, problem):
    (file := tmp_path / "keys").write_bytes(content)
    with pytest.raises(ConfigError, match=problem) as caught:
        read_credentials(Config(api_key_file=file))
    assert "hush" not in str(caught.value)


def test_a_certificate_needs_its_own_key_in_the_same_file_or_another(tmp_path):
    ours, other = (trustme.CA().issue_cert("localhost") for _ in range(2))
    both, key = tmp_path / "both", tmp_path / "key"
    both.write_bytes(b"\xef\xbb\xbf" + ours.private_key_and_cert_chain_pem.bytes().replace(b"\n", b"\r\n"))
    assert len(read_credentials(Config(ssl_certfile=both)).fingerprint) == 64
    ours.cert_chain_pems[0].write_to_path(both)
    other.private_key_pem.write_to_path(key)
    with pytest.raises(ConfigError, match="is not that of --ssl-certfile"):
        read_credentials(Config(ssl_certfile=both, ssl_keyfile=key))
    with pytest.raises(ConfigError, match="needs --ssl-certfile"):
        read_credentials(Config(ssl_keyfile=key))
