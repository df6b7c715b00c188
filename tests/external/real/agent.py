"""The kinds of stream that harness/agent_model can produce, and what a valid answer to each looks like."""

import json
import re

THOUGHT = r"The user asks about \w+\. I should be (brief|clear|exact) here, and then give a \w+ answer\."
TEXT = (
    r"Paris is a (large|busy|calm) city with a cat 猫 on every wall\. "
    r"People come for the \w+, stay for the \w+ and leave with a smile 🙂 at last\."
)
CITY = {"city": {"type": "string"}, "summary": {"type": "string"}, "stars": {"type": "integer"}}
SCHEMA = {"type": "object", "properties": CITY, "required": list(CITY), "additionalProperties": False}
PLACE = {"city": {"type": "string"}, "unit": {"type": "string"}}
PARAMETERS = {"type": "object", "properties": PLACE, "required": list(PLACE), "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": PARAMETERS, "strict": True}}]
SAMPLED = {"temperature": 1, "min_p": 0.05}


def ask(question, **fields):
    return {"messages": [{"role": "user", "content": question}], "temperature": 0, **fields}


def tell(**fields):
    return ask("Tell me about Paris.", **fields)


KINDS = {
    "reasoning": tell(),
    "sampled": tell(**SAMPLED),
    "logprobs": tell(logprobs=True, top_logprobs=2),
    "idle fields": tell(**SAMPLED, tools=TOOLS, prompt_cache_key="a", unheard_of=1),
    "stop": tell(stop=[" and leave", "never said"]),
    "limit": tell(max_tokens=40),
    "one call": ask("Weather in Lima?", tools=TOOLS),
    "two calls": ask("Weather in Lima and Rome?", tools=TOOLS, **SAMPLED),
    "required call": ask("Weather in Lima?", tools=TOOLS, tool_choice="required"),
    "schema": ask(
        "Describe Oslo as JSON.",
        response_format={"type": "json_schema", "json_schema": {"name": "city", "schema": SCHEMA}},
    ),
    "penalties": tell(presence_penalty=0.3, frequency_penalty=0.1),
    "seed": tell(**SAMPLED, seed=5),
    "choices": tell(**SAMPLED, n=2, seed=5),
    "completion": {"prompt": "<|im_start|>user\nTell me about Paris.<|im_end|>\n<|im_start|>assistant\n"}
    | {"temperature": 0, "max_tokens": 100},
}


def check_valid(kind, answer):
    """The model has few ways to answer, so a lost or repeated token shows."""
    assert len(answer) == KINDS[kind].get("n", 1)
    for choice in answer:
        content, finish = choice["content"].strip(), choice["finish"]
        if kind == "completion":
            assert re.fullmatch(rf"<think>\n{THOUGHT}\n</think>\n\n{TEXT}", content) and finish == "stop"
            continue
        assert re.fullmatch(THOUGHT, choice["reasoning"].strip()), choice
        if "call" in kind:
            cities = ["Lima", "Rome"][: 1 + (kind == "two calls")]
            calls = [(name, json.loads(arguments)) for name, arguments in choice["calls"]]
            assert calls == [("get_weather", {"city": city, "unit": "celsius"}) for city in cities]
            assert (content, finish) == ("", "tool_calls")
        elif kind == "schema":
            assert (
                re.fullmatch(r"a \w+ place with fine \w+", json.loads(content)["summary"])
                and finish == "stop"
            )
        elif kind == "limit":
            assert content.startswith("Paris is") and finish == "length"
        else:
            rest = " and leave with a smile 🙂 at last." if kind == "stop" else ""
            assert re.fullmatch(TEXT, content + rest) and finish == "stop", choice
