"""The options of a `vllm serve` line that concern the public endpoint apply to ours."""

import socket
import ssl
from urllib.parse import urlsplit

import pytest
import requests
import trustme

from tests.external.doubles import vllm_program
from tests.external.engines import seen

ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    for name, holder in (("server", "127.0.0.1"), ("client", "client.example")):
        authority.issue_cert(holder).private_key_and_cert_chain_pem.write_to_path(folder / f"{name}.pem")
    return folder


@pytest.fixture(scope="module")
def deployment(launch_shared, tiny_model, files):
    (files / "vllm.yaml").write_text(
        f"ssl-certfile: {files}/server.pem\nssl-ca-certs: {files}/ca.pem\nssl-cert-reqs: 2\n"
        f"allowed-origins: '[\"{ORIGIN}\"]'\nallowed-methods: [POST]\nroot-path: /llm\n"
    )
    flags = "--engine", "vllm", "--engine-bin", vllm_program(files), "--config", files / "vllm.yaml"
    flags += "--api-key", "one", "two", "--allow-credentials", "--ssl-ciphers", "ECDHE+AES256"
    return launch_shared(tiny_model, *flags, "--served-model-name", "house", "house-old", model=None)


@pytest.fixture
def send(deployment, files):
    def send(method, path, key="one", headers=(), **options):
        options = {"verify": files / "ca.pem", "cert": str(files / "client.pem"), "timeout": 60} | options
        with requests.Session() as session:
            session.trust_env = False
            headers = {"authorization": f"Bearer {key}", **dict(headers)}
            return session.request(method, deployment.url + path, headers=headers, **options)

    return send


def test_every_key_and_name_works_with_and_without_the_root_path(send):
    body = {"model": "house-old", "prompt": "Hi", "max_tokens": 1}
    assert send("POST", "/llm/v1/completions", "two", json=body).ok
    assert send("POST", "/v1/completions", "one", json=body).ok
    assert send("POST", "/llm/v1/completions", "three", json=body).status_code == 401


def test_a_client_needs_a_certificate_and_an_allowed_cipher(deployment, files, send):
    with pytest.raises(requests.ConnectionError):
        send("GET", "/health", cert=None)

    def shake_hands(ciphers):
        context = ssl.create_default_context(cafile=files / "ca.pem")
        context.load_cert_chain(files / "client.pem")
        context.maximum_version = ssl.TLSVersion.TLSv1_2
        context.set_ciphers(ciphers)
        with socket.create_connection(("127.0.0.1", urlsplit(deployment.url).port), 60) as plain:
            context.wrap_socket(plain, server_hostname="127.0.0.1").close()

    shake_hands("ECDHE+AES256")
    with pytest.raises((ssl.SSLError, ConnectionError)):
        shake_hands("ECDHE+AES128")


def test_pages_get_the_origins_methods_and_credentials_that_were_allowed(send):
    def preflight(origin, method):
        headers = {"origin": origin, "access-control-request-method": method}
        return send("OPTIONS", "/v1/completions", headers=headers)

    assert preflight(ORIGIN, "POST").headers["access-control-allow-credentials"] == "true"
    asked = (ORIGIN, "POST"), (ORIGIN, "DELETE"), ("https://other.example", "POST")
    assert [preflight(*each).ok for each in asked] == [True, False, False]


def test_the_engine_gets_none_of_them(deployment):
    (start,) = seen(deployment, "argv")
    assert [word for word in start["argv"] if word.startswith(("--ssl", "--allow", "--root", "--api"))] == []


def test_a_rolling_restarts_arguments_follow_the_same_rules(deployment):
    def restart(arguments):
        return deployment.command("restart", "--rolling", "--force", f"--engine-args={arguments}")

    assert "would change --tp" in restart("-tp 2").stderr
    assert restart("--hf-token hunter2 --dtype half --root-path /other").returncode == 0
    start = seen(deployment, "argv")[-1]
    assert start["argv"][-2:] == ["--dtype", "half"] and "hunter2" not in start["argv"]
    assert start["env"]["HF_TOKEN"] == "hunter2" and "our --root-path is set" in deployment.output
