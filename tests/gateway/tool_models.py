"""Chat templates that write tool calls in each known way, and a tiny model that has one."""

import json

from harness.tiny_models import write_tiny_model

MARKER_TOKEN = 259
_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls %}CALL{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def template_with(call):
    return _TEMPLATE.replace("CALL", call)


_JSON = '{"name": "{{ call.function.name }}", "KEY": {{ call.function.arguments | tojson }}}'
TAGGED_TEMPLATE = template_with(f"<tool_call>\n{_JSON.replace('KEY', 'arguments')}\n</tool_call>")
BARE_TEMPLATE = template_with(_JSON.replace("KEY", "parameters"))
XML_TEMPLATE = template_with(
    "<tool_call>\n<function={{ call.function.name }}>\n"
    "{% for name, value in call.function.arguments | items %}"
    "<parameter={{ name }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
)
OTHER_TEMPLATE = template_with("<function={{ call.function.name }}>")


def write_tool_model(folder, template=TAGGED_TEMPLATE, marker="<tool_call>", *, special=False):
    """As in Qwen, the marker is one token, and the vocabulary is padded."""
    write_tiny_model(folder, vocab_size=272)
    (folder / "chat_template.jinja").write_text(template)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    added = tokenizer["added_tokens"]
    added.append({**added[0], "id": MARKER_TOKEN, "content": marker, "special": special})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder
