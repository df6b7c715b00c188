import pytest
import trustme

from fastdeploy_dp import Config, ConfigError
from fastdeploy_dp.config.credentials import check_access, check_reload, read_credentials


def test_a_key_file_may_be_saved_as_users_save_files(tmp_path):
    (file := tmp_path / "keys").write_bytes(
        b"\xef\xbb\xbfalice  one\r\n\r\n# a comment\r\n two \r\nalice\tthree"
    )
    credentials = read_credentials(Config(api_key_file=file, api_key="four"))
    names = [credentials.name_of(key) for key in (b"one", b"two", b"three", b"four", b"alice", b"")]
    assert names == ["alice", "default", "alice", "default", None, None]


@pytest.fixture
def read_keys(tmp_path):
    def read(text):
        (file := tmp_path / "keys").write_text(text)
        return read_credentials(Config(api_key_file=file))

    return read


@pytest.mark.parametrize(
    ("line", "name", "key"),
    [
        ("one # laptop", "default", "one"),
        ("one #my laptop", "default", "one"),
        ("alice one #laptop", "alice", "one"),
        ("alice o#ne", "alice", "o#ne"),
        ("alice #Xk3mP9qL2vB7nR4t", "alice", "#Xk3mP9qL2vB7nR4t"),
    ],
)
def test_a_comment_after_a_key_is_skipped_and_a_key_keeps_its_hash_sign(read_keys, line, name, key):
    credentials = read_keys(line)
    assert len(credentials.key_names) == 1 and credentials.name_of(key.encode()) == name


def test_a_reload_neither_turns_authentication_off_nor_makes_a_name_a_key(read_keys):
    old = read_keys("alice one\nsearch two")
    with pytest.raises(ConfigError, match="never turns authentication off"):
        check_reload(old, read_credentials(Config(no_auth=True)))
    for cut in ("alice one\nsearch", "alice one\nsea", "a"):
        with pytest.raises(ConfigError, match="would become a key"):
            check_reload(old, read_keys(cut))
    check_reload(old, read_keys("alice one\nthree"))
    check_reload(read_credentials(Config()), old)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.7", "gpu7", "localhost.example"])
@pytest.mark.parametrize("settings", [{}, {"ssl_cert_reqs": 1}, {"node_rank": 1, "serve_api": True}])
def test_an_api_beyond_loopback_needs_a_key(host, settings):
    with pytest.raises(ConfigError, match=r"FD_DP_API_KEY.*--no-auth"):
        read_credentials(Config(host=host, **settings))


@pytest.mark.parametrize(
    "settings",
    [
        *({"host": host} for host in ("127.0.0.1", "127.8.0.1", "::1", "Localhost")),
        {"api_key": "key"},
        {"api_key_file": "not read"},
        {"ssl_cert_reqs": 2},
        {"no_auth": True},
        {"node_rank": 1},
    ],
)
def test_what_does_not_leave_an_api_open(settings):
    assert check_access(Config(**{"host": "0.0.0.0", **settings})) is None


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"\n# hush\n", "holds no key"),
        (b"a b hush", "line 1: expected KEY or NAME KEY"),
        (b"search one\nhush-2222 #laptop", "line 2: .* could be a comment or a key"),
        (b"hush0123456789abcdef0123456789 laptop", "line 1: expected KEY or NAME KEY, in that order"),
        (b"search hush\nsearch", "line 2: this key is also a key's name"),
        (b"a hush\nb hush", "a and b have the same key"),
        ("\nhush\u00e9".encode(), "line 2: expected ASCII"),
        ("hush".encode("utf-16"), "not UTF-8"),
        (b"hush\n" * (1 << 19), "over 1 MiB"),
    ],
    ids=["empty", "three words", "comment or key", "swapped", "cut", "shared", "not ASCII", "UTF-16", "huge"],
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
