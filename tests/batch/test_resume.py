"""The output as a job's memory."""

import fcntl
import json
import shutil
from pathlib import Path

import pytest

from tests.batch.jobs import read_rows
from tests.batch.scripted_server import refusal

SAMPLES = Path(__file__).with_name("format_1")
REQUESTS = [{"prompt": "a"}, {"custom_id": "é", "prompt": "b"}, {"prompt": "c"}]
RESULTS = {"1": "A", "é": "B", "3": "C"}


def test_an_output_cut_off_anywhere_is_completed_without_redoing_a_row(job, server):
    job.write(*REQUESTS).run("--concurrency", 1)
    whole = job.output.read_bytes()
    ends = [place for place, byte in enumerate(whole) if byte == ord("\n")]
    near_ends = (end + offset for end in ends for offset in (-1, 0, 1, 2))
    for length in sorted({0, 1, whole.index("é".encode()) + 1, *near_ends, *range(0, len(whole), 37)}):
        job.output.write_bytes(whole[:length])
        assert job.run("--concurrency", 1).code == 0
        assert job.output.read_bytes() == whole
        assert len(server.bodies) == sum(end > length for end in ends)


def test_zeros_that_a_power_cut_left_are_mended(job):
    job.write(*REQUESTS).run()
    job.output.write_bytes(job.output.read_bytes().splitlines(keepends=True)[0] + bytes(5000))
    assert job.run().code == 0 and job.results == RESULTS


@pytest.mark.parametrize(
    ("name", "flags", "sent", "ids"),
    [
        ("requests.jsonl", [], ["torn", "not begun"], ["a", "2", "é", "7", "6", "line-7", "8", "9", "z"]),
        ("pages", ["--prompt", "Read it."], ["Read it."], ["1.png", "more/2.png"]),
    ],
)
def test_a_stored_output_of_format_1_resumes(job, server, name, flags, sent, ids):
    """Users hold such files. If this fails, mend the code, and leave the samples as they are."""
    job.input = SAMPLES / name
    stored = SAMPLES / f"{job.input.stem}.output.jsonl"
    shutil.copyfile(stored, job.output)
    ran = job.run("--concurrency", 1, *flags)
    assert server.prompts == sent, ran.err
    assert sorted(job.results) == sorted(ids)
    assert job.output.read_bytes().startswith(stored.read_bytes().rpartition(b"\n")[0])


def test_lines_added_to_the_input_extend_the_job_even_if_the_output_was_saved_anew(job, server):
    job.write(*REQUESTS[:2]).run()
    rows = [json.dumps(row, sort_keys=True) for row in read_rows(job.output).values()]
    job.output.write_bytes("\r\n".join(reversed(rows)).encode("utf-8-sig"))
    ran = job.write(*REQUESTS).run()
    assert ran.code == 0 and server.prompts == ["c"] and "Kept from earlier runs: 2" in ran.out
    assert job.results == RESULTS


def test_an_output_of_other_input_is_left_as_it_is(job, server):
    job.write(*REQUESTS).run("--concurrency", 1)
    ours = job.output.read_bytes()
    first, *others = ours.splitlines(keepends=True)
    openais = b'{"id":"batch_req_1f","custom_id":"1","response":null,"error":null}\n'
    for requests, content, cause in [
        ([{"prompt": "other"}, *REQUESTS[1:]], ours[:-9], "its answer to line 1 is for another request"),
        ([{**REQUESTS[0], "seed": 1}, *REQUESTS[1:]], ours, "its answer to line 1 is for another request"),
        (REQUESTS[:2], ours, "no request with the id '3'"),
        (REQUESTS, ours + first, "its line 4 repeats the id '1'"),
        (REQUESTS, b"".join([first[:50], b"\n", *others]), "its line 1 was not written by this command"),
        (REQUESTS, b"my notes", "its line 1 was not written by this command"),
        (REQUESTS, b'{"prompt": "a"}\n', "its line 1 was not written by this command"),
        (REQUESTS, openais, "its line 1 was not written by this command"),
        (REQUESTS, b'{"id":"batch_req_v2_x","new":1}\n', "a later release"),
    ]:
        job.output.write_bytes(content)
        ran = job.write(*requests).run("--retry-failed")
        assert ran.code == 2 and cause in ran.err
        assert job.output.read_bytes() == content and not server.bodies


@pytest.mark.parametrize(("flags", "weights"), [(["--model", "adapter"], "first"), ([], "retrained")])
def test_a_job_does_not_go_on_with_another_model_unless_asked_to(job, server, flags, weights):
    server.headers = {"x-dp-weights": "first"}
    job.write(*REQUESTS[:1]).run()
    before = job.output.read_bytes()
    server.headers = {"x-dp-weights": weights}
    ran = job.write(*REQUESTS[:2]).run(*flags)
    assert ran.code == 2 and "answers of echo (weights first)" in ran.err and "--mix-models" in ran.err
    assert job.output.read_bytes() == before
    assert job.run(*flags, "--mix-models").code == 0
    assert job.write(*REQUESTS).run(*flags).code == 0 and job.results == RESULTS


def test_a_change_of_model_under_a_running_job_stops_it(job, server):
    async def change(request):
        server.headers = {"x-dp-weights": "retrained"}

    server.headers, server.script["b"] = {"x-dp-weights": "first"}, [change]
    assert job.write(*REQUESTS).run("--concurrency", 1).code == 2 and job.results == {"1": "A"}


def test_lines_may_name_different_models_and_rows_need_not_name_their_weights(job, server):
    requests = [{"prompt": "a"}, {"prompt": "b", "model": "adapter"}] * 2
    job.write(*requests[:1]).run()
    server.headers = {"x-dp-weights": "first"}
    assert job.write(*requests).run().code == 0 and len(job.results) == 4


def test_failed_rows_stay_until_they_are_retried(job, server):
    server.script["b"] = [refusal(400)]
    assert job.write(*REQUESTS[:2], "{oops").run().code == 3
    assert read_rows(job.output)["é"]["response"]["status_code"] == 400
    ran = job.run()
    assert ran.code == 3 and "- line 2: HTTP 400: not now" in ran.out and not server.bodies

    ran = job.write(*REQUESTS).run()
    assert ran.code == 2 and "pass --retry-failed" in ran.err
    job.output.chmod(0o600)
    assert job.run("--retry-failed").code == 0
    assert job.results == RESULTS and sorted(server.prompts) == ["b", "c"]
    assert job.output.stat().st_mode & 0o777 == 0o600
    assert sorted(job.output.parent.iterdir()) == [job.input, job.output]


def test_cut_off_answers_can_count_as_failed_and_be_asked_again_with_more_room(job, server):
    job.write({"prompt": "a"}, {"prompt": "long"})
    assert job.run("--max-tokens", 2).code == 0
    assert job.run("--fail-cut-off").code == 3 and not server.bodies

    assert job.run("--fail-cut-off", "--retry-failed", "--max-tokens", 3).code == 3
    row = read_rows(job.output)["2"]
    assert row["error"]["code"] == "cut_off" and row["response"]["status_code"] == 200

    ran = job.run("--retry-failed", "--max-tokens", 9)
    assert ran.code == 0 and "0 cut off" in ran.out and server.prompts == ["long"]
    assert job.results == {"1": "A", "2": "LONG"}


def test_two_commands_never_write_one_output(job, server):
    with job.output.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        ran = job.write(*REQUESTS).run()
    assert ran.code == 1 and "another batch command" in ran.err and not server.bodies


def test_an_input_that_changes_under_the_job_stops_it(job, server):
    async def change(request):
        job.write({"custom_id": "new", "prompt": "x"})

    server.script["/health"] = [change]
    ran = job.write(*REQUESTS).run()
    assert ran.code == 1 and "was changed while the job ran" in ran.err and not server.bodies
