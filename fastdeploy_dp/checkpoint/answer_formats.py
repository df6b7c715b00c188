"""The text formats in which models write their reasoning and their tool calls."""

import json
from dataclasses import dataclass

# The reasoning of Qwen 3, QwQ and DeepSeek-R1.
OPENING_TAG = "<think>"
CLOSING_TAG = "</think>"
TAGS = (OPENING_TAG, CLOSING_TAG)
SPACES = " \n"  # the characters that models put around the tags


@dataclass(frozen=True)
class CallFormat:
    marker: str  # the text that starts a call; if it is empty, a call must be the whole answer
    arguments_key: str  # the JSON key of the call's arguments
    tail: str  # the text after the arguments

    def head(self, name: str) -> str:
        """The text of a call up to its arguments."""
        call = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '
        return f"{self.marker}\n{call}" if self.marker else call

    def write(self, name: str, arguments: str) -> str:
        return self.head(name) + arguments + self.tail


class XmlFormat(CallFormat):
    """Each argument is an element. A string stands there as it is, and any other value as JSON."""

    parameter_end = "\n</parameter>\n"

    def head(self, name: str) -> str:
        return f"{self.marker}\n<function={name}>\n"

    def parameter(self, name: str) -> str:
        return f"<parameter={name}>\n"


XML = XmlFormat("<tool_call>", "", "</function>\n</tool_call>")  # Qwen3-Coder, Qwen 3.5, Nemotron 3
TAGGED = CallFormat("<tool_call>", "arguments", "}\n</tool_call>")  # Qwen 2.5, Qwen 3, Hermes
BARE = CallFormat("", "parameters", "}")  # Llama 3.1 to 3.3
