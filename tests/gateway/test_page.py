"""The status page, in Chromium."""

import json
import os
import re
import signal
import subprocess

import pytest
from selenium.webdriver import ActionChains

from harness.deployment import PATIENCE, wait_for
from tests.browser import Browser
from tests.operating import output_of

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)><b>&amp;"
# Has the page's next requests for one path answered with this text, until it is loaded again.
ANSWER_WITH = """
const [path, body] = arguments, real = window.fetch;
window.fetch = async (url, options) => url.endsWith(`/${path}`) ? new Response(body) : real(url, options);
"""
# Adds fields to the requests of the prompt box, since a random model may otherwise stop at once.
ADD_FIELDS = """
const [fields] = arguments, real = window.fetch;
window.fetch = (url, options) =>
  real(url, {...options, body: options.body && JSON.stringify({...JSON.parse(options.body), ...fields})});
"""
# Shortens the page's waits between polls.
HURRY = "const real = setTimeout; window.setTimeout = (callback, ms) => real(callback, ms / 5);"
# Whether each element that a selector finds lies within the window.
IN_VIEW = """
return [...document.querySelectorAll(arguments[0])].map(node => node.getBoundingClientRect()).map(box =>
  box.width > 0 && Math.min(box.left, box.top) >= 0 && box.right <= innerWidth && box.bottom < innerHeight + 1
);
"""


@pytest.fixture(scope="module")
def served(launch_shared, tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys").write_text("sesame\nguest brief\n")
    flags = "--served-model-name", MARKUP, "--api-key-file", keys, "--failover-timeout", 1
    deployment = launch_shared("--dp", 2, *flags, "--root-path", "/llm")
    deployment.headers, deployment.keys = {"authorization": "Bearer sesame"}, keys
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
    browser.execute_script(HURRY)
    yield browser
    browser.execute_script("sessionStorage.clear()")
    assert browser.texts("img, b") == []
    # Errors in the script, and whatever its security policy has refused.
    assert [entry for entry in browser.get_log("browser") if entry["source"] != "network"] == []


@pytest.fixture
def page(locked, served):
    give_key(locked, "sesame")
    wait_for(locked.find("#ranks").is_displayed)
    locked.execute_script(ADD_FIELDS, {"logit_bias": {str(ord("<")): 100}})
    yield locked
    for fault in ("slow", "hold", "hang_loading"):
        served.clear_fault(fault)
    served.wait_healed()


def column(page, heading):
    return page.texts(f"#ranks td:nth-child({page.texts('#headings th').index(heading) + 1})")


def fill_in(page, prompt, max_tokens):
    for selector, text in (("#prompt", prompt), ("#limit", max_tokens)):
        page.find(selector).clear()
        page.find(selector).send_keys(text)


def ask(page, prompt, max_tokens):
    fill_in(page, prompt, max_tokens)
    page.find("#send").click()


def show_status(page, status, stage):
    page.execute_script(ANSWER_WITH, "status", json.dumps(status))
    wait_for(lambda: page.texts("#stage") == [stage])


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


def test_the_key_form_keeps_polling_and_keeps_what_is_typed(locked):
    give_key(locked, "wrong")
    wait_for(lambda: locked.find("#refusal").text == "That is not the key.")
    locked.find("#key").send_keys("ses")
    locked.set_network_conditions(offline=True, latency=0, throughput=0)
    wait_for(lambda: locked.texts("#stage") == ["unreachable"])
    locked.delete_network_conditions()
    wait_for(lambda: locked.texts("#stage") == ["needs the key"])
    give_key(locked, "ame")
    wait_for(lambda: locked.texts("#stage") == ["serving"])


def test_a_key_that_is_revoked_is_not_called_wrong(locked, served):
    give_key(locked, "brief")
    wait_for(lambda: locked.texts("#stage") == ["serving"])
    served.keys.write_text("sesame\n")
    assert served.command("reload").returncode == 0
    wait_for(lambda: locked.find("#refusal").text.startswith("Your key is no longer accepted"))


def test_a_prompt_is_answered_or_refused_with_the_reason(page):
    ask(page, "Hello", 5)
    assert "5 tokens in" in outcome(page) and page.texts("#answer") == ["<<<<<"]
    page.find("#mode").send_keys("completion")
    ask(page, "Hello", 3)
    assert "cut off at max tokens" in outcome(page) and page.texts("#answer") == ["<<<"]
    ask(page, "Hello", 10**6)
    assert outcome(page).startswith("400: ")


def test_a_double_click_sends_once_and_the_end_of_a_long_answer_stays_in_view(page, served):
    page.pretend(390, 600)
    served.set_fault("hold", 1)
    fill_in(page, "Hello", 600)
    ActionChains(page).double_click(page.find("#send")).perform()
    wait_for(lambda: served.metric("sequences_open") == 1)
    served.clear_fault("hold")
    assert "600 tokens in" in outcome(page) and page.execute_script(IN_VIEW, "#outcome") == [True]
    above, shown, whole = map(
        page.find("#answer").get_property, ("scrollTop", "clientHeight", "scrollHeight")
    )
    assert above > 0 and above + shown == pytest.approx(whole, abs=1)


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


def test_as_ranks_crash_the_page_is_degraded_then_down_and_says_what_became_of_each_answer(page, served):
    def kill_the_rank_of_an_answer():
        served.set_fault("hold", 2)
        ask(page, "Hello", 5)
        rank = wait_for(lambda: [rank["rank"] for rank in served.ranks() if rank["running"]])[0]
        wait_for(lambda: page.texts("#answer") == ["<<"])
        served.kill_rank(rank)
        return rank

    page.get_log("browser")  # empties it
    earlier_restarts = [rank["restarts"] for rank in served.ranks()]
    served.set_fault("hang_loading")
    first = kill_the_rank_of_an_answer()
    wait_for(lambda: page.texts("#stage, #summary") == ["degraded", "1 of 2 ranks ready, 1 restarting"])
    served.clear_fault("hold")
    assert outcome(page).startswith(f"began on rank {first}, and moved when that rank was lost")
    assert "SIGKILL" in page.texts("#events .error")[0] and "SIGKILL" in column(page, "Last error")[first]

    wait_for(lambda: served.total("running") == 0)
    kill_the_rank_of_an_answer()
    assert outcome(page).startswith("no rank could take this request") and page.texts("#answer") == ["<<"]
    assert page.get_log("browser") == []  # a cut connection would be in it
    wait_for(lambda: page.texts("#stage") == ["down"])

    before = served.get("/status").json()["totals"]
    assert served.complete().status_code == 503  # without reaching a rank
    counts = f"{before['ended_total'] + 1} ended, {before['failed_total'] + 1} of them in an error"
    wait_for(lambda: counts in page.find("#counts").text)

    for fault in ("hold", "hang_loading"):
        served.clear_fault(fault)
    wait_for(lambda: page.texts("#stage, #summary") == ["serving", "2 of 2 ranks ready"])
    assert column(page, "Restarts") == [str(restarts + 1) for restarts in earlier_restarts]


def test_an_answer_that_a_planned_restart_moves_says_so(page, served):
    served.set_fault("slow", 0.02)
    page.execute_script(ADD_FIELDS, {"ignore_eos": True})
    ask(page, "Hello", 8000)
    rank = wait_for(lambda: [rank["rank"] for rank in served.ranks() if rank["running"]])[0]
    assert served.command("restart", rank).returncode == 0
    served.clear_fault("slow")
    assert outcome(page).startswith(f"began on rank {rank}, and moved when that rank restarted as planned")


def test_the_charts_have_one_span_and_begin_again_with_a_new_start(page, served):
    def show_at(seconds, **totals):
        status["totals"] |= {"clock": seconds, **totals}
        show_status(page, status | {"stage": f"at {seconds}"}, f"at {seconds}")
        return page.texts(".span"), page.texts(".peak")[1]

    status = served.get("/status").json()
    assert show_at(0, run="first") == (["last 60 s"] * 4, "")
    assert show_at(100, open=77) == (["last 100 s"] * 4, "peak 77")
    assert show_at(101, run="second") == (["last 60 s"] * 4, "")


def test_a_start_shows_the_download_and_then_each_ranks_phase(page, served):
    status = served.get("/status").json() | {"stage": "starting"}
    model = status["models"][0] | {"state": "fetching", "progress": f"downloading {MARKUP}"}
    show_status(page, status | {"ranks": [], "models": [model]}, "starting")
    assert page.texts("#summary, #notices p") == ["no ranks yet", f"downloading {MARKUP}"]
    status["ranks"][1] |= {"state": "starting", "phase": "loading weights"}
    show_status(page, status, "starting")
    wait_for(lambda: page.texts("#notices p") == ["rank 1: loading weights"])
    assert page.texts("#summary, #ranks small") == ["1 of 2 ranks ready, 1 starting", "loading weights"]


def test_ranks_that_an_operator_took_out_make_it_degraded_and_other_versions_are_named(page, served):
    status = served.get("/status").json()
    changes = [{"version": "0.0.1"}, {"state": "disabled"}, {"state": "draining", "paused": True}]
    status["ranks"] = [status["ranks"][0] | {"rank": rank} | each for rank, each in enumerate(changes)]
    show_status(page, status, "degraded")
    assert column(page, "State") == ["ready", "disabled", "paused"] and page.title.startswith("degraded")
    assert page.texts("#summary") == ["1 of 3 ranks ready, 1 disabled, 1 paused"]
    version = f"version 0.0.1 runs in rank 0; the launcher has {status['version']}"
    assert page.texts("#notices p") == ["rank 1 is disabled", "rank 2 is paused", version]


def test_a_model_whose_only_rank_is_disabled_is_named_and_can_still_be_chosen(page, served):
    status = served.get("/status").json()
    status["models"].append(status["models"][0] | {"name": "other", "state": "waiting", "tasks": []})
    status["ranks"][1] |= {"model": "other", "state": "disabled"}
    show_status(page, status, "degraded")
    assert page.texts("#notices p") == ["other has no ready rank", "rank 1 is disabled"]
    assert page.texts("#chosen-model option") == [MARKUP, "other"]


def test_several_models_are_listed_and_a_prompt_goes_to_the_chosen_one(page, served):
    status = served.get("/status").json()
    failed = {"name": "other", "state": "failed", "error": MARKUP, "ranks": 1, "ready_ranks": 0}
    status["models"].append(status["models"][0] | failed)
    show_status(page, status, "degraded")
    assert page.texts("#models td:nth-child(-n+3)") == [
        MARKUP,
        "serving",
        "2 of 2",
        "other",
        "failed",
        "0 of 1",
    ]
    assert page.texts("#notices p") == [f"other cannot serve: {MARKUP}"]
    assert column(page, "Model") == [MARKUP, MARKUP]
    page.find("#chosen-model").send_keys("other")
    ask(page, "Hello", 1)
    assert re.match("404: .*other", outcome(page))  # the server has only the first


def test_on_a_phone_a_ranks_state_and_last_error_need_no_scrolling(page, served):
    status = served.get("/status").json()
    status["ranks"][1] |= {"state": "failed", "last_error": "was killed by SIGKILL while loading weights"}
    page.pretend(390, 844)
    show_status(page, status, "degraded")
    cells = "#ranks tr:last-child :is([data-heading=State], [data-heading='Last error'])"
    assert page.execute_script(IN_VIEW, cells) == [True, True]
    assert min(page.find(control).rect["height"] for control in ("#send", "#mode", "#limit")) >= 44


def test_on_a_phone_the_reference_breaks_no_field_name(browser, served):
    browser.pretend(360, 740)
    browser.get(f"{served.url}/docs")
    lines = """return [...document.querySelectorAll("h3[id] ~ table td:first-child")].map(cell => {
        const range = new Range(); range.selectNodeContents(cell); return range.getClientRects().length; })"""
    assert set(browser.execute_script(lines)) == {1}
    assert browser.execute_script("return document.documentElement.scrollWidth") == 360


def test_under_a_root_path_the_page_leads_to_a_first_call_that_works(page, served):
    page.get(f"{served.url}/llm")
    wait_for(lambda: page.texts("#stage") == ["serving"])
    loaded = page.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)")
    assert set(loaded) == {f"{served.url}/llm/status"}
    page.find("header a").click()
    command = wait_for(lambda: page.texts("pre"))[0]
    assert page.current_url == f"{served.url}/llm/docs" and f"{served.url}/llm/v1/" in command
    env = {"PATH": os.environ["PATH"], "FD_DP_API_KEY": "sesame"}
    answer = subprocess.run(command, shell=True, env=env, capture_output=True, timeout=PATIENCE, check=True)
    assert json.loads(answer.stdout)["choices"][0]["message"]["role"] == "assistant"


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


def test_waiting_requests_are_shown_by_key_name_and_an_unloaded_model_is_not_down(page, served):
    status = served.get("/status").json()
    status["queued"][MARKUP] = next(iter(status["queued"].values())) | {"waiting": 37}
    status["models"][0]["state"] = "idle"
    for rank in status["ranks"]:
        rank["state"] = "idle"
    show_status(page, status, "serving")
    wait_for(lambda: MARKUP in page.find("#queue").text and "37" in page.find("#queue").text)
    assert page.texts("#stage, #summary") == ["serving", "0 of 2 ranks ready, 2 idle"]


def test_a_canary_is_compared_with_the_other_ranks(page, served):
    output_of(served, "restart", "--rolling", "--max-num-seqs", 7, "--canary", 1)
    wait_for(lambda: page.texts("#rollout td:first-child") == ["old: 1", "new: 0"])
    output_of(served, "rollback")
    wait_for(lambda: not page.find("#rollout-card").is_displayed())
