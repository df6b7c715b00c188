"""The text formats in which models write their reasoning and their tool calls."""

import json
from dataclasses import dataclass

# The reasoning of Qwen 3, QwQ and DeepSeek-R1.
OPENING_TAG = "<think>"
CLOSING_TAG = "</think>"
TAGS = (OPENING_TAG, CLOSING_TAG)
ANSWER_TAGS = ("<response>", "</response>")  # which ERNIE 4.5 Thinking puts around the text that follows
SPACES = " \n"  # the characters that models put around the tags


@dataclass(frozen=True)
class CallFormat:
    """An answer's calls are written as: marker, opening, call, [separator, call]..., closing."""

    marker: str  # if it is empty, a call must be the whole answer
    call: str  # with NAME and ARGUMENTS in their places
    separator: str = ""  # if it is empty, an answer has only one call
    opening: str = ""
    closing: str = ""
    sign: str = ""  # text that shows this format in a template which writes earlier calls otherwise, or not
    other_marker: str = ""  # that some of the models write instead

    @property
    def markers(self) -> list[str]:
        return [self.marker, *filter(None, [self.other_marker])]

    def head(self, name: str) -> str:
        """The text of a call up to its arguments."""
        return self.call.partition("ARGUMENTS")[0].replace("NAME", json.dumps(name, ensure_ascii=False)[1:-1])

    @property
    def tail(self) -> str:
        return self.call.partition("ARGUMENTS")[2]

    def write(self, name: str, arguments: str) -> str:
        return self.marker + self.opening + self.head(name) + arguments + self.tail + self.closing


_JSON = '{"name": "NAME", "arguments": ARGUMENTS}'
# Qwen 2.5, Qwen 3, Hermes, SmolLM3, Granite 4, ERNIE 4.5
TAGGED = CallFormat("<tool_call>", f"\n{_JSON}\n</tool_call>", "\n<tool_call>", sign='<tool_call>\n{"name": ')
# Qwen3-Coder, Qwen 3.5, Nemotron 3. Each argument is an element, which holds a string as it is, or else JSON.
XML = CallFormat("<tool_call>", "\n<function=NAME>\nARGUMENTS</function>\n</tool_call>", "\n<tool_call>")
XML_PARAMETER, XML_PARAMETER_END = "<parameter={}>\n", "\n</parameter>\n"
BARE = CallFormat("", '{"name": "NAME", "parameters": ARGUMENTS}')  # Llama 3.1 to 3.3
CALL_FORMATS = (
    TAGGED,
    XML,
    CallFormat("[TOOL_CALLS]", _JSON, ", ", " [", "]"),  # Mixtral, Mistral 7B
    CallFormat("[TOOL_CALLS]", _JSON, ", ", "[", "]"),  # Mistral Nemo
    CallFormat("[TOOL_CALLS]", "NAME[ARGS]ARGUMENTS", "[TOOL_CALLS]", sign="[CALL_ID]"),  # later Mistrals
    # Granite 3. Its 3.1 writes the other marker, although its template asks for the first.
    CallFormat("<|tool_call|>", _JSON, ", ", "[", "]", "<|tool_call|> followed by a JSON", "<tool_call>"),
    CallFormat("<TOOLCALL>", _JSON, ", ", "[", "]</TOOLCALL>"),  # Nemotron Nano 2
    CallFormat("<function=", "NAME>ARGUMENTS</function>", "<function="),  # Functionary 3.1
    BARE,
)


def is_part_of_a_format(special_token: str) -> bool:
    """If so, grammars may spell it, and parsers must see it."""
    parts = (part for form in CALL_FORMATS for part in (form.marker, form.call, form.closing))
    return special_token in TAGS or any(special_token in part for part in parts)
