"""Runs the `batch` command, and reads what it wrote."""

import json


def lines_of(requests):
    return "".join((each if isinstance(each, str) else json.dumps(each)) + "\n" for each in requests)


def read_rows(path):
    """By id, each of which must be there once."""
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    by_id = {row["custom_id"]: row for row in rows}
    assert len(by_id) == len(rows)
    return by_id


def text_of(row):
    choice = row["response"]["body"]["choices"][0]
    return choice["message"]["content"] if "message" in choice else choice["text"]


class Job:
    """In this process, against a scripted server."""

    def __init__(self, cli, server, folder):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self._cli, self._server = cli, server

    def write(self, *requests):
        self.input.write_text(lines_of(requests))
        return self

    def run(self, *flags, **variables):
        """Afterwards the server's record has this run's requests alone."""
        self._server.bodies.clear()
        return self._cli(
            "batch", self.input, "-o", self.output, "--url", self._server.url, *flags, **variables
        )

    @property
    def results(self):
        """Each id's text, or its error's message."""
        rows = read_rows(self.output)
        return {name: row["error"]["message"] if row["error"] else text_of(row) for name, row in rows.items()}
