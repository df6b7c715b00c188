import json

import pytest

from fastdeploy_dp import ConfigError
from fastdeploy_dp.checkpoint.chat_template import ChatTemplate
from harness.tiny_models import CHAT_TEMPLATE

HELLO = [{"role": "user", "content": "<é>"}]


@pytest.fixture
def template(tmp_path):
    def template(source, **config):
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": source, **config}))
        return ChatTemplate(tmp_path)

    return template


def test_a_conversation_becomes_a_prompt(template):
    prompt = template(CHAT_TEMPLATE).render(HELLO, {"add_generation_prompt": True})
    assert prompt == "<|im_start|>user\n<é><|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("source", "prompt"),
    [
        ("{{ bos_token }}{{ eos_token }}", "<s></s>"),
        ("{{ messages[0] | tojson }}", '{"role": "user", "content": "<é>"}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("  {% if true %}\nx{% endif %}\n", "x"),
        ("{% for n in [1, 2] %}{{ n }}{% break %}{% endfor %}", "1"),
        ("{% generation %}x{% endgeneration %}", "x"),
        ("{{ strftime_now('%Y') | length }}", "4"),
        ("{{ messages[0].content }}{{ tools is none }}{{ documents is none }}", "<é>TrueTrue"),
        ([{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}], "b"),
    ],
)
def test_templates_get_what_transformers_gives_them(template, source, prompt):
    tokens = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "add_bos_token": True}
    assert template(source, **tokens).render(HELLO, {}) == prompt


def test_a_template_file_beats_the_tokenizers_config(template, tmp_path):
    (tmp_path / "chat_template.jinja").write_text("new", encoding="utf-8-sig")
    assert template("old").render(HELLO, {}) == "new"


def test_the_developer_is_the_system_unless_the_template_knows_better(template):
    messages = [{"role": "developer", "content": ""}]
    assert template("{{ messages[0].role }}").render(messages, {}) == "system"
    assert template("{# developer #}{{ messages[0].role }}").render(messages, {}) == "developer"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages[0].content + 1 }}", "does not accept"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_refusal_is_a_value_error(template, source, message):
    with pytest.raises(ValueError, match=message):
        template(source).render(HELLO, {})


@pytest.mark.parametrize("source", ["{% if %}", 7, [{"template": "a"}]])
def test_a_broken_template_is_found_at_load(template, source):
    with pytest.raises(ConfigError, match="chat template"):
        template(source)
