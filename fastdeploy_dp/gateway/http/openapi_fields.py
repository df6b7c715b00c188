"""What the OpenAPI document says about request fields, beyond the types that it reads from the classes."""

from typing import Any

Json = dict[str, Any]

# By field name, for every request that has the field. The document lists fields in this order.
_MEANINGS = {
    "messages": "The conversation so far, oldest message first.",
    "prompt": "The text to continue. It may also be a list of token ids, or a list of several prompts.",
    "input": "A text, or the items of a conversation. Needed unless previous_response_id is given.",
    "tokens": "Token ids of the model's vocabulary.",
    "query": "The text to compare the documents with.",
    "documents": "The texts to sort by relevance.",
    "model": "A name from GET /v1/models. By default, the first model.",
    "max_tokens": "The most tokens to generate. The prompt and these must fit the model's max_model_len.",
    "max_output_tokens": "The most tokens to generate. The prompt and these must fit the context.",
    "stream": "Sends the answer as server-sent events while it is generated.",
    "stream_options": "With include_usage, a stream's last chunk has the token counts.",
    "system": "The system prompt.",
    "instructions": "The system prompt.",
    "temperature": "0 always takes the likeliest token. Higher values give more varied answers.",
    "top_p": "Samples from the likeliest tokens whose probabilities add up to this.",
    "top_k": "Samples from this many of the likeliest tokens. 0 and -1 turn it off.",
    "min_p": "Leaves out tokens whose probability is below this share of the likeliest token's.",
    "stop": "Ends the answer at this text, or at any of these.",
    "stop_sequences": "Ends the answer at any of these texts.",
    "seed": "Seeds the sampling, so that an answer can be repeated. By default, random.",
    "n": "The number of answers for each prompt.",
    "response_format": "Holds the answer to JSON, or to a JSON schema.",
    "text": "Its format holds the answer to JSON, or to a JSON schema.",
    "output_config": "A JSON schema for the answer, and the reasoning effort.",
    "output_format": "The older place of output_config.format.",
    "tools": "Functions that the model may call, each with a name of its own.",
    "tool_choice": "Whether the model may, must or must not call a tool, or which one it must call.",
    "parallel_tool_calls": "Allows several calls in one answer.",
    "previous_response_id": "Continues the conversation of this stored response.",
    "store": "Keeps the response, so that it can be fetched or continued.",
    "max_completion_tokens": "Another name for max_tokens. It is used if both are given.",
    "min_tokens": "Nothing stops the answer before this many tokens. At most max_tokens.",
    "presence_penalty": "Above 0, discourages each token that the answer already has.",
    "frequency_penalty": "Above 0, discourages a token the more often the answer has it.",
    "repetition_penalty": "Above 1, discourages the tokens of the prompt and of the answer so far.",
    "logit_bias": "Maps a token id of the model's vocabulary to a number that is added to its logit.",
    "logprobs": "Returns the log-probability of each token.",
    "top_logprobs": "Also returns this many alternatives for each token. Needs logprobs: true.",
    "echo": "Puts the prompt before the answer. With logprobs, it scores the prompt.",
    "stop_token_ids": "Ends the answer at any of these token ids of the model's vocabulary.",
    "include_stop_str_in_output": "Keeps the text that stopped the answer.",
    "ignore_eos": "Keeps generating after the model's end-of-sequence token.",
    "skip_special_tokens": "Leaves special tokens out of the text.",
    "add_special_tokens": "Lets the tokenizer add tokens such as BOS. By default, only to a plain prompt.",
    "add_generation_prompt": "Opens the assistant's turn. The default, unless a message is continued.",
    "continue_final_message": "Continues the last message. add_generation_prompt must not be true.",
    "chat_template_kwargs": "Variables for the chat template, such as enable_thinking.",
    "reasoning_effort": "Passed to the chat template.",
    "reasoning": "The reasoning effort. `none` turns reasoning off, if the model allows that.",
    "thinking": "The type `disabled` turns reasoning off, if the model allows that.",
    "separate_reasoning": "Moves a <think> block from `content` to `reasoning`.",
    "include_reasoning": "With false, the answer leaves out its reasoning.",
    "thinking_token_budget": "Ends the reasoning after this many tokens. -1 sets no limit.",
    "thinking_budget_tokens": "Another name for thinking_token_budget.",
    "cache_salt": "Requests share cached prefixes only if they have the same salt.",
    "service_tier": "`flex` uses only the capacity that other requests leave free.",
    "return_token_ids": "Adds token_ids and prompt_token_ids to the answer.",
    "return_token_strs": "Adds the text of each token to the answer.",
    "metadata": "Labels that the response repeats, up to 64 KiB.",
    "include": "Further parts to return. Log-probabilities need an engine that has this API itself.",
    "encoding_format": "`float` or `base64`.",
    "top_n": "Returns only this many of the best documents.",
}
_TEXT: Json = {"type": "string", "minLength": 1}
_ID: Json = {"type": "integer", "minimum": 0}
_IDS: Json = {"type": "array", "items": _ID, "minItems": 1}
_TOKEN_LIMITS = ("max_tokens", "max_completion_tokens")
_MESSAGE: dict[str, Json] = {
    "role": {"description": "Who wrote it: system, user, assistant or tool."},
    "content": {"description": "A text, or a list of parts. Only an assistant's message may lack it."},
}

# The code that serves a request refuses more than its class does. The next three tables say so.
# This one has keywords to add to a field's schema. An `anyOf` replaces the field's own.
_GENERATION: dict[str, Json] = {
    "stop_token_ids": {"items": _ID},
    "logit_bias": {"propertyNames": {"pattern": "^[0-9]+$"}},
}
_CHAT: dict[str, Json] = {
    **_GENERATION,
    **{name: {"anyOf": [{"type": "integer", "minimum": 1}, {"type": "null"}]} for name in _TOKEN_LIMITS},
    "tool_choice": {
        "description": "`required` and a named function need tools. With tools, `auto` needs a chat template "
        "that writes tool calls as Qwen's or Llama 3's does."
    },
}
_AMENDMENTS: dict[str, dict[str, Json]] = {
    "ChatRequest": _CHAT,
    "TokenizeChat": _CHAT,
    "CompletionRequest": {
        **_GENERATION,
        "prompt": {
            "anyOf": [_TEXT, _IDS, {"type": "array", "items": {"anyOf": [_TEXT, _IDS]}, "minItems": 1}]
        },
        "max_tokens": {"description": f"{_MEANINGS['max_tokens']} By default, 16. 0 needs echo: true."},
        "logprobs": {"description": "Returns each token's log-probability, and this many alternatives."},
    },
    "ChatMessage": _MESSAGE,
    "EngineMessage": _MESSAGE,
    "ContentPart": {"type": {"enum": ["text"], "description": "Images and audio need an external engine."}},
    "ResponseFormat": {"json_schema": {"description": "Needed, with its schema, for the type json_schema."}},
    "TokenizeText": {"prompt": {"description": "The text to tokenize."}},
    "EngineEmbeddingRequest": {"input": {"description": "The text to embed, or a list of texts."}},
}
# Fields that are accepted only with a value that has no effect.
_LEFT_OUT = {
    "ChatRequest": ("best_of", "echo"),
    "TokenizeChat": ("best_of", "echo"),
    "CompletionRequest": ("best_of",),
}


def _has(**fields: Json) -> Json:
    """The schema of an object that has these fields, with such values."""
    return {"properties": fields, "required": list(fields)}


_TRUE: Json = {"const": True}
_OBJECT: Json = {"type": "object"}
# Rules that span fields: if an object fits the first schema, it must fit the second.
_RULES: dict[str, list[tuple[Json, Json]]] = {
    "ChatRequest": [
        (_has(top_logprobs={"minimum": 1}), _has(logprobs=_TRUE)),
        (_has(tool_choice={"not": {"enum": ["none", "auto"]}}), _has(tools={"minItems": 1})),
        (_has(continue_final_message=_TRUE), {"not": _has(add_generation_prompt=_TRUE)}),
    ],
    "CompletionRequest": [(_has(**{name: {"const": 0}}), _has(echo=_TRUE)) for name in _TOKEN_LIMITS],
    "ChatMessage": [(_has(role={"not": {"const": "assistant"}}), _has(content={"not": {"type": "null"}}))],
    "ContentPart": [({}, _has(text={"type": "string"}))],
    "ResponseFormat": [
        (
            _has(type={"const": "json_schema"}),
            {"anyOf": [_has(schema=_OBJECT), _has(json_schema=_OBJECT | _has(schema=_OBJECT))]},
        )
    ],
    "ResponsesRequest": [({"not": _has(previous_response_id=_TEXT)}, _has(input={"not": {"const": []}}))],
}


def explained(name: str, schema: Json, *, is_body: bool) -> Json:
    """The schema of the class `name`, with descriptions and with the limits that the class does not state.

    `is_body` says that the class is a whole request. Its fields are then put in the order of their use.
    """
    fields = {field: s for field, s in schema["properties"].items() if field not in _LEFT_OUT.get(name, ())}
    if is_body:
        described = {f: fields[f] | {"description": text} for f, text in _MEANINGS.items() if f in fields}
        fields = described | {field: s for field, s in fields.items() if field not in described}
    for field, keywords in _AMENDMENTS.get(name, {}).items():
        fields[field] = fields[field] | keywords
    rules = [{"if": condition, "then": demand} for condition, demand in _RULES.get(name, ())]
    return schema | {"properties": fields} | ({"allOf": rules} if rules else {})
