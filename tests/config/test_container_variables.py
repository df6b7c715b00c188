import json
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdeploy_dp import Config, ConfigError
from fastdeploy_dp.config.sources import load_config, unused_settings
from fastdeploy_dp.config.values import words

JSON = st.recursive(
    st.none() | st.integers() | st.text("ab \"'\\={[é"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("a '"), inner, max_size=3),
    max_leaves=6,
).filter(lambda value: isinstance(value, (list, dict)))


def service(name):
    """What Kubernetes sets for a Service with this name."""
    return {
        f"{name}_PORT": "tcp://127.0.0.1:18601",
        f"{name}_PORT_80_TCP": "tcp://127.0.0.1:18601",
        f"{name}_PORT_80_TCP_PORT": "80",
        f"{name}_SERVICE_HOST": "127.0.0.1",
        f"{name}_SERVICE_PORT": "80",
        f"{name}_SERVICE_PORT_HTTP": "80",
    }


@pytest.mark.parametrize(
    "written", ['{"image":2}', """'{"image":2}'""", r'"{\"image\":2}"', r"{\"image\":2}"]
)
def test_json_among_the_extra_arguments_arrives_whole(written):
    cfg = load_config({}, {"EXTRA_VLLM_ARGS": f"--limit-mm-per-prompt {written} --seed 1"}, from_env=True)
    assert cfg.engine_args == ("--limit-mm-per-prompt", '{"image":2}', "--seed", "1")


@settings(derandomize=True, deadline=None)
@given(JSON, st.sampled_from([str, shlex.quote]))
def test_any_json_arrives_whole_quoted_or_not(value, quote):
    text = json.dumps(value)
    assert words(f"--a {quote(text)} 'b c' --d={quote(text)}") == ("--a", text, "b c", f"--d={text}")


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("a {}[]\"'=:1\\")))
def test_arguments_that_are_quoted_for_a_shell_are_not_changed(arguments):
    assert words(shlex.join(arguments)) == tuple(arguments)


def test_brackets_that_are_not_json_are_split_as_before():
    assert words("--port {port} --host [::1] [a 'b c']") == (
        "--port",
        "{port}",
        "--host",
        "[::1]",
        "[a",
        "b c]",
    )


@pytest.mark.parametrize("name", ["VLLM", "FD_DP", "FD_DP_PROBE"])
def test_a_kubernetes_service_link_is_ignored_with_one_warning(name):
    environ = service(name) | service("REDIS")
    cfg = load_config({}, environ, from_env=True)
    assert cfg == Config()
    (warning,) = unused_settings(cfg, environ)
    assert warning.startswith(f"{name}_PORT is ignored, because it is a Kubernetes service link")


def test_a_port_beside_a_service_link_is_still_read():
    assert load_config({}, service("FD_DP") | {"VLLM_PORT": "8001"}, from_env=True).port == 8001
    with pytest.raises(ConfigError, match="VLLM_PORT: expected a whole number"):
        load_config({}, {"VLLM_PORT": "http://127.0.0.1:1"}, from_env=True)


def test_an_ipv6_host_may_be_in_brackets():
    cfg = load_config({"advertise_host": "[fd00::7]"}, {"HOST": "[::]"}, from_env=True)
    assert (cfg.host, cfg.advertise_host) == ("::", "fd00::7")


def test_an_ipv6_address_without_a_port_is_not_taken_for_one_with_a_port():
    with pytest.raises(ConfigError, match=r"--head: expected HOST:PORT, or \[ADDRESS\]:PORT"):
        Config(head="::1")


@pytest.mark.parametrize(
    ("given", "urls"),
    [
        ("[::1]:8000", ["http://[::1]:8000"]),
        ("[fd00::7]:1/v1, https://[fd00::8]", ["http://[fd00::7]:1", "https://[fd00::8]"]),
        ("[a:1,b:2]", ["http://a:1", "http://b:2"]),
    ],
)
def test_a_list_of_urls_may_hold_ipv6_addresses(given, urls):
    assert list(Config(attach=given).attach) == urls


def test_each_variable_of_other_images_counts():
    values = """MODEL_ID MODEL_NAME SERVED_MODEL_NAME HOST PORT VLLM_PORT TENSOR_PARALLEL_SIZE MAX_MODEL_LEN
    MAX_NUM_SEQS QUANTIZATION VLLM_API_KEY STARTUP_TIMEOUT_S EXTRA_VLLM_ARGS DTYPE GPU_MEMORY_UTILIZATION
    MM_PROCESSOR_CACHE_GB TOOL_CALL_PARSER LOGITS_PROCESSORS"""
    switches = ["ENABLE_PREFIX_CACHING", "TRUST_REMOTE_CODE", "ENABLE_AUTO_TOOL_CHOICE"]
    environs = [*({name: "2"} for name in values.split()), *({name: "1"} for name in switches)]
    assert [environ for environ in environs if load_config({}, environ, from_env=True) == Config()] == []
