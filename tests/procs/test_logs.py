import json
import logging
import threading

from fastdeploy_dp.procs import logs
from harness.deployment import wait_for


def test_a_log_rotates_and_shows_control_characters_as_text(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(logs, "MAX_FILE_BYTES", 200)
    writer = logs.LogWriter(tmp_path)
    for number in range(50):
        writer.write("rank 3", f"line {number}")
    writer.write("rank 3", b"\x1b[2J\xff\rforged")
    writer.flush()
    assert sorted(file.name for file in tmp_path.iterdir()) == ["rank-3.log", "rank-3.log.1"]
    assert all(file.stat().st_size < 260 for file in tmp_path.iterdir())
    assert capfd.readouterr().err.endswith("[rank 3] line 49\n[rank 3] \\x1b[2J\ufffd\\rforged\n")


def test_only_an_api_servers_marked_line_gives_json_logs_their_fields(tmp_path, capfd):
    writer, fields = logs.LogWriter(tmp_path, "json"), '{"request_id": "a"}'
    for name, mark in (("api 0", logs.FIELDS_MARK), ("api 0", ""), ("rank 0", logs.FIELDS_MARK)):
        writer.write(name, mark + fields)
    writer.flush()
    lines = map(json.loads, capfd.readouterr().err.splitlines())
    assert [list(line)[2:] for line in lines] == [["request_id"], ["message"], ["message"]]


def test_a_reader_that_stops_costs_lines_which_are_counted(monkeypatch):
    monkeypatch.setattr(logs, "MAX_QUEUED_RECORDS", 5)
    stuck, may_go_on, written = threading.Event(), threading.Event(), []

    class Reader(logging.Handler):
        def emit(self, record):
            stuck.set()
            may_go_on.wait()
            written.append(record.getMessage())

    handler = logs.BackgroundHandler(Reader())
    for number in range(100):
        handler.handle(logging.makeLogRecord({"msg": f"line {number}"}))
        assert stuck.wait(60)
    may_go_on.set()
    wait_for(lambda: len(written) == 6)
    handler.handle(logging.makeLogRecord({"msg": "later"}))
    wait_for(lambda: written[-1] == "later")
    assert written[5] == "line 5" and written[6].startswith("dropped 94 log lines")
