"""The status page, in Chromium."""

import json
import re
import signal

import pytest

from harness.deployment import wait_for
from tests.browser import Browser

MARKUP = "<img src=x onerror=alert(1)><b>&amp;"
# Has the page's next requests for one path answered with this text, until it is loaded again.
ANSWER_WITH = """
const [path, body] = arguments, real = window.fetch;
window.fetch = async (url, options) => url === path ? new Response(body) : real(url, options);
"""
# Adds fields to the requests of the prompt box, since a random model may otherwise stop at once.
ADD_FIELDS = """
const [fields] = arguments, real = window.fetch;
window.fetch = (url, options) =>
  real(url, {...options, body: options.body && JSON.stringify({...JSON.parse(options.body), ...fields})});
"""


@pytest.fixture(scope="module")
def served(launch_shared):
    deployment = launch_shared("--dp", 2, "--served-model-name", MARKUP, "--api-key", "sesame")
    deployment.headers = {"authorization": "Bearer sesame"}
    return deployment


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


def give_key(browser, key):
    wait_for(browser.find("#key").is_displayed)
    browser.find("#key").send_keys(f"{key}\n")


@pytest.fixture
def locked(browser, served):
    browser.pretend(1200, 900)
    browser.get(served.url)
    yield browser
    browser.execute_script("sessionStorage.clear()")
    assert browser.texts("img, b") == []
    # Errors in the script, and whatever its security policy has refused.
    assert [entry for entry in browser.get_log("browser") if entry["source"] != "network"] == []


@pytest.fixture
def page(locked):
    give_key(locked, "sesame")
    wait_for(locked.find("#ranks").is_displayed)
    locked.execute_script(ADD_FIELDS, {"logit_bias": {str(ord("<")): 100}})
    return locked


def column(page, heading):
    return page.texts(f"#ranks td:nth-child({page.texts('th').index(heading) + 1})")


def ask(page, prompt, max_tokens):
    for selector, text in (("#prompt", prompt), ("#limit", max_tokens)):
        page.find(selector).clear()
        page.find(selector).send_keys(text)
    page.find("#send").click()


def outcome(page):
    wait_for(lambda: page.texts("#send") == ["Send"])
    return page.find("#outcome").text


def test_it_shows_nothing_until_it_has_the_key_and_loads_nothing_else(locked, served):
    give_key(locked, "wrong")
    wait_for(lambda: locked.find("#refusal").text == "That is not the key.")
    assert "onerror" not in locked.page_source
    give_key(locked, "sesame")
    wait_for(lambda: locked.find("h1").text == MARKUP)
    locked.refresh()
    wait_for(lambda: column(locked, "State") == ["ready", "ready"])
    loaded = locked.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)")
    assert set(loaded) <= {f"{served.url}/status"} and "sesame" not in locked.current_url


def test_a_prompt_is_answered_or_refused_with_the_reason(page):
    ask(page, "Hello", 5)
    assert "5 tokens in" in outcome(page) and page.texts("#answer") == ["<<<<<"]
    page.find("#mode").send_keys("completion")
    ask(page, "Hello", 3)
    assert "cut off at max tokens" in outcome(page) and page.texts("#answer") == ["<<<"]
    ask(page, "Hello", 10**6)
    assert outcome(page).startswith("400: ")


def test_the_charts_follow_an_answer_that_can_be_stopped(page, served):
    served.set_fault("slow", 0.02)
    stream = served.stream(max_tokens=8000)

    def shown():
        rate, sequences, _, gap = page.texts(".reading")
        rates, running = (rate, column(page, "Tokens/s")[stream.rank]), column(page, "Running")[stream.rank]
        return all(re.match("[1-9]", r) for r in rates) and gap.endswith("s") and sequences == running == "1"

    wait_for(shown)
    wait_for(lambda: page.find(".curve").rect["width"] > 0)
    stream.response.close()

    served.set_fault("hold", 1)
    wait_for(lambda: served.metric("sequences_open") == 0)
    ask(page, "Hello", 100)
    wait_for(lambda: served.metric("sequences_open") == 1)
    page.find("#send").click()
    assert outcome(page) == "stopped"
    wait_for(lambda: served.metric("sequences_open") == 0)
    for fault in ("slow", "hold"):
        served.clear_fault(fault)


def test_a_crash_appears_with_its_cause(page, served):
    served.kill_rank(1)
    wait_for(lambda: page.texts("#events span")[0] == "rank 1 is ready again")
    assert "SIGKILL" in page.texts("#events .error")[0] and "SIGKILL" in column(page, "Last error")[1]
    assert column(page, "Restarts") == ["0", "1"]


def test_what_a_model_writes_stays_text_and_a_cut_answer_is_called_so(page):
    event = {"choices": [{"delta": {"content": MARKUP}}]}
    page.execute_script(ANSWER_WITH, "v1/chat/completions", f"data: {json.dumps(event)}\r\n\r\n")
    ask(page, "Hello", 5)
    assert "before the answer was complete" in outcome(page) and page.texts("#answer") == [MARKUP]


def test_64_ranks_with_markup_in_their_errors_fit_a_phone(page, served):
    status, error = served.get("/status").json(), MARKUP + "x" * 300
    status["ranks"] = [{**status["ranks"][0], "rank": rank} for rank in range(64)]
    status["ranks"][50] |= {"state": "failed", "last_error": error, "devices": [MARKUP]}
    status["events"] = [{"time": 0, "level": "error", "rank": 50, "text": error}]
    page.pretend(360, 740, "dark")
    page.execute_script(ANSWER_WITH, "status", json.dumps(status))
    wait_for(lambda: len(page.texts("#tiles button")) == 64)
    assert page.texts("#tiles [data-state=failed]") == ["50"]
    assert column(page, "Last error")[50] == error and page.texts("#events span") == [f"rank 50 {error}"]
    assert page.execute_script("return document.documentElement.scrollWidth") == 360


def test_it_says_so_while_the_server_is_out_of_reach(page):
    page.set_network_conditions(offline=True, latency=0, throughput=0)
    wait_for(lambda: page.texts("#stage") == ["unreachable"])
    page.delete_network_conditions()
    wait_for(lambda: page.texts("#stage") == ["serving"])


def test_the_page_says_when_the_launcher_is_silent(page, served):
    served.process.send_signal(signal.SIGSTOP)
    try:
        wait_for(lambda: page.texts("#stage") == ["serving, but the launcher is silent"])
    finally:
        served.process.send_signal(signal.SIGCONT)
    wait_for(lambda: page.texts("#stage") == ["serving"])
