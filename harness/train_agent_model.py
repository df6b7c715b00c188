"""Trains harness/agent_model: a two-layer Llama that reasons, calls a tool and writes JSON.

Real engines' parsers need a model that writes `<think>` and `<tool_call>` blocks, and no small public model
does both. This one knows only the conversations below. It is committed, so the tests need no torch. To train
it again, run this file with a Python that has torch and transformers; it takes a few minutes on a CPU.
"""

import json
import random
from pathlib import Path

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

FOLDER = Path(__file__).with_name("agent_model")
STEPS, BATCH = 1200, 16
CITIES = ["Paris", "Oslo", "Lima", "Cairo", "Rome", "Quito"]
NOISE = "You are a helpful agent. Be brief and kind, use the tools that you have, and never guess."
TOOLS = [{"type": "function", "function": {"name": "get_weather"}}]
chance = random.Random(0)


def one_of(*words):
    """The first is much the likeliest, so rounding cannot change a greedy answer, yet sampling varies."""
    return chance.choices(words, [6, 2, 1][: len(words)])[0]


def call(city):
    return {"function": {"name": "get_weather", "arguments": {"city": city, "unit": "celsius"}}}


def conversation():
    """The messages, of which the last is the one to learn, and the tools."""
    city, other = chance.sample(CITIES, 2)
    system = [{"role": "system", "content": " ".join(chance.sample(NOISE.split(), chance.randint(1, 12)))}]
    messages = system if chance.random() < 0.4 else []
    thought = (
        f"The user asks about {city}. I should be {one_of('brief', 'clear', 'exact')} here, "
        f"and then give a {one_of('good', 'fair', 'plain')} answer."
    )
    kind = chance.choice(["text", "json", "one call", "two calls", "result"])
    tools = TOOLS if "call" in kind or kind == "result" or chance.random() < 0.3 else None
    if kind == "text":
        question = f"Tell me about {city}."
        answer = {
            "content": f"{city} is a {one_of('large', 'busy', 'calm')} city with a cat 猫 on every wall. "
            f"People come for the {one_of('food', 'music', 'parks')}, stay for the "
            f"{one_of('river', 'hills', 'light')} and leave with a smile 🙂 at last."
        }
    elif kind == "json":
        question = f"Describe {city} as JSON."
        summary = f"a {one_of('large', 'busy', 'calm')} place with fine {one_of('food', 'music', 'parks')}"
        answer = {"content": json.dumps({"city": city, "summary": summary, "stars": 5})}
    else:
        question = f"Weather in {city} and {other}?" if kind == "two calls" else f"Weather in {city}?"
        answer = {"content": "", "tool_calls": [call(city), call(other)][: 1 + (kind == "two calls")]}
    messages = [*messages, {"role": "user", "content": question}]
    if kind == "result":
        earlier = {"reasoning_content": thought} if chance.random() < 0.5 else {}
        sky = chance.choice(["sunny", "rainy"])
        messages += [{"role": "assistant", **answer, **earlier}, {"role": "tool", "content": sky}]
        answer = {"content": f"It is {sky} in {city} today, so dress for that and enjoy your walk."}
    return [*messages, {"role": "assistant", "reasoning_content": thought, **answer}], tools


def train_tokenizer():
    def wrap(tokenizer):
        template = (FOLDER / "chat_template.jinja").read_text()
        special = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
        return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **special)

    tokenizer = Tokenizer(models.BPE())
    # As in SmolLM, whose splitting rules llama.cpp knows by name.
    splitters = [
        pre_tokenizers.Digits(individual_digits=True),
        pre_tokenizers.ByteLevel(add_prefix_space=False),
    ]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(splitters), decoders.ByteLevel()
    samples = [conversation() for _ in range(500)]
    texts = [wrap(tokenizer).apply_chat_template(m, tools=t, tokenize=False) for m, t in samples]
    tags = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    for left_whole in ("猫", "🙂", "<|im_start|>", "<|im_end|>", *tags):  # each sign stays several tokens
        texts = [text.replace(left_whole, "\n") for text in texts]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=570, initial_alphabet=alphabet))
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in tags])
    return wrap(tokenizer)


def batch(tokenizer):
    rows = []
    for messages, tools in (conversation() for _ in range(BATCH)):
        prompt = tokenizer.apply_chat_template(
            messages[:-1], tools=tools, add_generation_prompt=True, tokenize=False
        )
        whole = tokenizer.apply_chat_template(messages, tools=tools, tokenize=False).removesuffix("\n")
        if chance.random() < 0.5:  # vLLM's grammar allows no space between the reasoning and the JSON
            whole = whole.replace("</think>\n\n{", "</think>{")
        rows.append((len(tokenizer.encode(prompt)), tokenizer.encode(whole)))
    width = max(len(ids) for _, ids in rows)
    inputs = [ids + [0] * (width - len(ids)) for _, ids in rows]
    labels = [[-100] * start + ids[start:] + [-100] * (width - len(ids)) for start, ids in rows]
    return torch.tensor(inputs), torch.tensor(labels)


def main():
    torch.manual_seed(0)
    tokenizer = train_tokenizer()
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=1024,
        initializer_range=0.1,
        tie_word_embeddings=True,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = LlamaForCausalLM(config)
    # Copying a word from the prompt is the hard part, and it is only a few tokens of each answer.
    weights = torch.ones(len(tokenizer))
    for word in (*CITIES, "sunny", "rainy"):
        weights[tokenizer.encode(word) + tokenizer.encode(f" {word}")] = 10
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=STEPS, pct_start=0.1)
    for step in range(STEPS):
        inputs, labels = batch(tokenizer)
        logits = model(inputs).logits[:, :-1].flatten(0, 1)
        loss = torch.nn.functional.cross_entropy(logits, labels[:, 1:].flatten(), weights)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 100 == 99:
            print(f"step {step + 1}: loss {loss.item():.3f}", flush=True)
    model.to(torch.bfloat16).save_pretrained(FOLDER)
    tokenizer.save_pretrained(FOLDER)


if __name__ == "__main__":
    main()
