"""What the command makes of files and folders."""

import base64
import json
import os

import pytest
from PIL import Image

from fastdeploy_dp.client.batch import inputs
from tests.batch.jobs import lines_of, read_rows


def test_both_forms_of_line_give_rows_in_openais_format(job, server):
    messages = [{"role": "user", "content": "one"}]
    ran = job.write(
        {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": messages}},
        {"custom_id": 7, "url": "/v1/completions", "body": {"model": "adapter", "prompt": "two"}},
        "",
        {"Prompt": "three", "max_tokens": 2, "temperature": None},
        {"messages": messages, "max_completion_tokens": 9, "service_tier": "auto"},
    ).run("--concurrency", 1, "--max-tokens", 50, "--temperature", 0, "--extra-body", '{"top_k": 1}')
    assert ran.code == 0, ran.err
    assert job.results == {"a": "ONE", "7": "TWO", "4": "TH", "5": "ONE"}
    assert "4 of 4 succeeded, 0 failed, 1 cut off" in ran.out

    row = read_rows(job.output)["a"]
    assert list(row) == ["id", "custom_id", "response", "error"]
    assert list(row["response"]) == ["status_code", "request_id", "body"]
    usual = {"model": "echo", "temperature": 0, "top_k": 1, "service_tier": "flex"}
    assert server.bodies[0] == {**usual, "max_tokens": 50, "messages": messages}
    assert server.bodies[1] == {**usual, "max_tokens": 50, "model": "adapter", "prompt": "two"}
    assert server.bodies[2]["temperature"] == 0
    assert server.bodies[3] == {
        **usual,
        "max_completion_tokens": 9,
        "messages": messages,
        "service_tier": "auto",
    }


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("ending", ["\r\n", "\r", " \n\n"])
def test_a_file_saved_another_way_is_the_same_input(job, server, encoding, ending):
    requests = [{"custom_id": "é", "prompt": "año\u2028🙂"}, {"custom_id": "b", "prompt": "x"}]
    text = ending.join(json.dumps(request, ensure_ascii=False) for request in requests)
    job.input.write_bytes(text.encode(encoding))
    assert job.run().code == 0
    assert job.results == {"é": "AÑO\u2028🙂", "b": "X"}
    assert job.write(*requests).run().code == 0 and not server.bodies


def test_a_bad_line_becomes_an_error_row_and_the_rest_go_on(job, server, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_LINE_CHARACTERS", 30_000)
    bad = [
        ('{"prompt": "x", "top_p": NaN}', "at 'NaN}'; write one whole JSON object"),
        ('["prompt"]', "expected one JSON object"),
        ({"text": "x"}, "either prompt or messages"),
        ({"prompt": 5}, "prompt: expected text"),
        ({"messages": "x"}, "messages: expected a list"),
        ({"custom_id": ["x"], "prompt": "x"}, "custom_id: expected"),
        ({"method": "GET", "prompt": "x"}, "method: expected POST"),
        ({"url": "http://127.0.0.1/v1/completions", "prompt": "x"}, "url: expected a route"),
        ({"url": "/v1/../status", "prompt": "x"}, "url: expected a route"),
        ({"prompt": "x", "timeout": "soon"}, "timeout: expected"),
        ({"prompt": "x", "image": "gone.png"}, "is not a file"),
        ({"prompt": "x" * 70_000}, "over 30,000 characters"),
        ('{"a":' + "[" * 10_000 + "]" * 10_000 + "}", "nested too deeply"),
        ('{"a":' + "[" * 300 + "]" * 300 + "}", "nested too deeply"),
        ('{"prompt": "año"}', "save the file as UTF-8"),
    ]
    job.input.write_bytes(lines_of([*(line for line, _ in bad), {"prompt": "good"}]).encode("latin-1"))
    ran = job.run()
    assert ran.code == 3 and server.prompts == ["good"]
    results = job.results
    for number, (_, cause) in enumerate(bad, 1):
        assert results[str(number)].startswith(f"line {number}: ") and cause in results[str(number)]
    assert "1 of 16 succeeded, 15 failed" in ran.out and "and 10 more" in ran.out
    assert job.run().code == 3 and job.results == results


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_is_the_same_input_as_its_items_on_lines(job, server, encoding, indent):
    requests = [{"prompt": "año ]"}, {"custom_id": "b", "prompt": "x"}, {"prompt": "y"}]
    text = "\n" + json.dumps(requests, indent=indent, ensure_ascii=False)
    job.input.write_text(text, encoding, newline="\r\n")
    assert job.run().code == 0
    assert job.results == {"1": "AÑO ]", "b": "X", "3": "Y"}
    assert job.write(*requests).run().code == 0 and not server.bodies


def test_a_bad_item_of_an_array_becomes_an_error_row(job):
    job.input.write_bytes('[{"prompt": "a"}, 7, {"prompt": "año"}]'.encode("latin-1"))
    assert job.run().code == 3
    assert job.results["1"] == "A"
    assert job.results["2"].startswith("item 2: expected one JSON object")
    assert job.results["3"].startswith("item 3: not UTF-8")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[{"prompt": "a"},\n{"prompt": "b"}', "is not one JSON array"),
        ('[{"role": "user"}]\n[{"role": "user"}]', "write one JSON object on each line"),
        ("[" * 50_000, "is not one JSON array"),
        ("[" + " " * (1 << 20) + "]", "array of over 1 MiB; write one request on each line"),
        ("[]", "holds no requests"),
        ('{"text": "a"}\n{"text": "b"}', "no valid request; line 1: expected either prompt or messages"),
        ('{\n  "prompt": "a"\n}', "write one whole JSON object on each line"),
    ],
    ids=range(7),
)
def test_a_file_without_a_usable_request_gives_one_error(job, monkeypatch, text, cause):
    monkeypatch.setattr(inputs, "MAX_ARRAY_BYTES", 1 << 20)
    ran = job.write(text).run()
    assert ran.code == 2 and cause in ran.err and not job.output.exists()


def test_a_route_may_lack_its_version(job, server):
    job.write({"url": "/chat/completions", "body": {"prompt": "a"}}, {"url": "completions", "prompt": "b"})
    assert job.run("--concurrency", 1).code == 0
    assert server.routes == ["/v1/chat/completions", "/v1/completions"] and "messages" in server.bodies[0]


def test_an_id_stays_with_the_first_line_that_chose_it(job, server):
    job.write(
        {"prompt": "unnamed"},
        {"custom_id": "1", "prompt": "named"},
        {"custom_id": 1, "prompt": "again"},
        {"custom_id": "line-1", "prompt": "odd"},
    )
    repeated = "line 3: custom_id: an earlier line has '1' too; give each line its own"
    for _ in range(2):
        assert job.run().code == 3
        assert job.results == {"1": "NAMED", "line-1": "ODD", "line-1_": "UNNAMED", "line-3": repeated}
    assert not server.bodies


def test_a_folder_gives_one_row_for_each_image(job, server, tmp_path):
    job.input = tmp_path / "scans"
    (job.input / "more").mkdir(parents=True)
    names = ["more/a.tif", "page2.PNG", "page10.jpg"]
    for name in [*names, ".hidden.png"]:
        Image.new("RGB", (4, 4)).save(job.input / name)
    (job.input / "zero.png").touch()
    (job.input / "notes.pdf").touch()
    job.output = job.input / "out.jsonl"

    ran = job.run("--prompt", "read", "--concurrency", 1)
    assert list(job.results) == [*names, "zero.png"]
    assert list(job.results.values())[:3] == ["READ"] * 3
    assert ran.code == 3 and "- zero.png: image: it is damaged" in ran.out
    url = server.bodies[1]["messages"][0]["content"][0]["image_url"]["url"]
    assert base64.b64decode(url.split(",")[1]) == (job.input / "page2.PNG").read_bytes()

    Image.new("RGB", (4, 4)).save(job.input / "zero.png")
    ran = job.run("--prompt", "read", "--retry-failed")
    assert ran.code == 0 and len(server.bodies) == 1
    assert "not images: 1, such as notes.pdf" in ran.err

    assert "is for another request" in job.run("--prompt", "translate").err
    Image.new("RGB", (5, 5)).save(job.input / "page2.PNG")
    assert "its answer to page2.PNG is for another request" in job.run("--prompt", "read").err


def test_an_input_that_cannot_be_a_job_is_refused_before_anything_is_written(job, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "blank").write_text("\n \n")
    (tmp_path / "folder").mkdir()
    for name, flags, cause in [
        ("gone", [], "No such file"),
        ("pipe", [], "not a regular file"),
        ("blank", [], "holds no requests"),
        ("blank", ["--prompt", "x"], "--prompt is only for a folder"),
        ("folder", [], "pass --prompt"),
        ("folder", ["--prompt", "x"], "holds no images"),
    ]:
        job.input = tmp_path / name
        ran = job.run(*flags)
        assert ran.code == 2 and cause in ran.err and not job.output.exists()


def test_a_linked_folder_is_read_once(tmp_path):
    for name in ("pages", "scans"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.png").touch()
    (tmp_path / "pages/more").symlink_to(tmp_path / "scans")
    (tmp_path / "scans/back").symlink_to(tmp_path / "pages")
    assert [entry.custom_id for entry in inputs.ImageFolderInput(tmp_path / "pages", "Read")] == [
        "1.png",
        "more/1.png",
    ]
