"""Cache-aware routing against round robin on conversations, and against least-load on unrelated prompts.

The ranks share their cache, so round robin only pays for copies.
"""

import asyncio
import random
import time

from benchmarks.rig import Timed, Verdicts, deployed, random_prompt, session
from benchmarks.serving import compare

# The histories grow to about 5,300 tokens in all. A rank holds 3,584 with its host tier, and two 7,168.
CACHES = ["--dp", 2, "--kv-cache-tokens", 2048, "--host-cache-tokens", 1536]
CONVERSATIONS = 10
HISTORY_TOKENS = 384
TURNS = 6
QUESTION_TOKENS = 16
ANSWER_TOKENS = 8
AT_ONCE = 4


async def converse(url):
    """Turns per second, from empty caches. Whose turn comes next is random but seeded."""
    generator = random.Random(0)
    histories = [random_prompt(HISTORY_TOKENS, generator) for _ in range(CONVERSATIONS)]
    order = [number for _ in range(TURNS) for number in generator.sample(range(CONVERSATIONS), CONVERSATIONS)]
    trace = [(number, random_prompt(QUESTION_TOKENS, generator)) for number in order]
    busy = set()

    async def user(http):
        while turn := next((turn for turn in trace if turn[0] not in busy), None):
            number, question = turn
            trace.remove(turn)
            busy.add(number)
            answer = await Timed(histories[number] + question, ANSWER_TOKENS).run(http, url)
            histories[number] = answer.prompt + answer.tokens
            busy.remove(number)

    async with session() as http:
        began = time.monotonic()
        await asyncio.gather(*(user(http) for _ in range(AT_ONCE)))
    return len(order) / (time.monotonic() - began)


def main():
    verdicts, rates = Verdicts(), {}
    for policy in ("cache-aware", "round-robin"):
        with deployed(*CACHES, "--routing", policy) as deployment:
            rates[policy] = asyncio.run(converse(deployment.url))
            computed = deployment.total("prefill_tokens_total")
            print(f"{policy}: {rates[policy]:.2f} turns/s, {computed} prompt tokens computed", flush=True)
    ratio = rates["cache-aware"] / rates["round-robin"]
    verdicts.check(ratio >= 0.97, f"conversations, against round robin: {ratio:.2f}x; at least 0.97")

    sides = (["--dp", 2], 16), (["--dp", 2, "--routing", "least-load"], 16)
    ratio, text = compare(*sides, 96, 48, rounds=9)
    verdicts.check(ratio >= 0.97, f"unrelated prompts, against least-load: {text}; at least 0.97")
    verdicts.exit()


if __name__ == "__main__":
    main()
