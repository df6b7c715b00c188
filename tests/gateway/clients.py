"""The official client, and a bare socket for what it would never send."""

import http.client
import json
import socket
from urllib.parse import urlsplit

import openai

from harness.deployment import PATIENCE

HELLO = [{"role": "user", "content": "Hello"}]


def sdk(deployment, key="none"):
    transport = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{deployment.url}/v1", api_key=key, max_retries=0, http_client=transport)


def connect(deployment, data=b""):
    connection = socket.socket()
    connection.settimeout(PATIENCE)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)  # soon full if it is not read
    connection.connect(("127.0.0.1", urlsplit(deployment.url).port))
    connection.sendall(data)
    return connection


def raw_post(body, *headers):
    data = json.dumps(body).encode()
    lines = [
        "POST /v1/completions HTTP/1.1",
        "Host: localhost",
        *headers,
        f"Content-Length: {len(data)}",
        "",
        "",
    ]
    return "\r\n".join(lines).encode() + data


def read_response(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.read()


def error_of(response, status=400):
    assert response.status_code == status, response.text[:500]
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error
