"""Checks each token of a rollout against the weights that its span names."""

from collections import defaultdict

from harness.engine import request, run, start_engine

TOLERANCE = 2e-3  # of a logprob. Two random models differ by about 1


def wrong_tokens(rollouts, folder_of, cache_dir, dtype="auto"):
    """`rollouts` are pairs of a prompt and a choice. `folder_of` gives a version's checkpoint by its name."""
    by_version, wrong = defaultdict(list), 0
    for prompt, choice in rollouts:
        spans = choice["weight_versions"]
        covered = [position for span in spans for position in range(span["start"], span["end"])]
        assert covered == list(range(len(choice["token_ids"]))), spans
        for span in spans:
            by_version[span["version"]].append((prompt, choice, span))
    for version, parts in by_version.items():
        engine = start_engine(folder_of(version), dtype=dtype, on_phase=str, cache_dir=str(cache_dir))
        for prompt, choice, span in parts:
            tokens = prompt + choice["token_ids"][: span["end"]]
            ((output,),) = run(engine, request(tokens, 0, prompt_logprobs=True, logprobs=0))
            true = output.prompt_logprobs[len(prompt) - 1 :]
            claimed = choice["logprobs"]["content"]
            for position in range(span["start"], span["end"]):
                is_same = claimed[position]["token_id"] == choice["token_ids"][position]
                wrong += not is_same or abs(claimed[position]["logprob"] - true[position].chosen) > TOLERANCE
    return wrong
