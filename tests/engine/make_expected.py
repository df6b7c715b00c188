"""Writes expected.json: what `transformers` gives in float32, greedily, one prompt at a time.

Needs torch and transformers, which the tests do not. From the repository root:

    python -m tests.engine.make_expected [MODEL or FAMILY]...
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from harness.tiny_models import FAMILIES, write_tiny_model

REAL_MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "HuggingFaceTB/SmolLM3-3B",
)
NEW_TOKENS = 24
STORY = (
    "The lighthouse keeper climbed the stairs every evening, trimmed the wick, wound the clockwork and "
    "wrote the weather in his log. "
)


def reference(folder: str | Path, prompts: list[list[int]]) -> list[dict]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    cases = []
    for prompt in prompts:
        tokens, logprobs = list(prompt), []
        step = model(torch.tensor([prompt]), use_cache=True)
        scores = step.logits[0].log_softmax(-1)
        prompt_logprobs = [scores[n, token].item() for n, token in enumerate(prompt[1:])]
        for _ in range(NEW_TOKENS):
            best = step.logits[0, -1].log_softmax(-1).topk(2)
            # Rounding, which differs between machines, must not be what decides a token.
            assert best.values[0] - best.values[1] > 1e-3, f"a near tie in {folder}; change the prompt"
            tokens.append(best.indices[0].item())
            logprobs.append(best.values[0].item())
            step = model(torch.tensor([tokens[-1:]]), past_key_values=step.past_key_values, use_cache=True)
        cases.append(
            {
                "prompt": prompt,
                "output": tokens[len(prompt) :],
                "logprobs": [round(value, 4) for value in logprobs],
                "prompt_logprobs": [round(value, 4) for value in prompt_logprobs],
            }
        )
    return cases


def real_prompts(name: str) -> list[list[int]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    questions = ["What is the capital of France?", "Write a Python function that adds two numbers."]
    chats = [
        tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, tokenize=False
        )
        for question in questions
    ]
    texts = ["Once upon a time", *chats, STORY * 10 + "One night, however,"]
    return [tokenizer.encode(text, add_special_tokens=False) for text in texts]


def main() -> None:
    path = Path(__file__).with_name("expected.json")
    expected = json.loads(path.read_text())
    tiny_prompts = [list(text.encode()) for text in ("A", STORY[:16], STORY[:45], STORY * 2 + "Then")]
    for name in sys.argv[1:] or [*FAMILIES, *REAL_MODELS]:
        if name in FAMILIES:
            with tempfile.TemporaryDirectory() as folder:
                expected[name] = reference(write_tiny_model(Path(folder), name), tiny_prompts)
        else:
            expected[name] = reference(name, real_prompts(name))
    models = (
        f'"{name}": [\n' + ",\n".join(json.dumps(case, separators=(",", ":")) for case in cases) + "\n]"
        for name, cases in expected.items()
    )
    path.write_text("{\n" + ",\n".join(models) + "\n}\n")


if __name__ == "__main__":
    with torch.no_grad():
        main()
