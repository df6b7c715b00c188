"""The pause that clients see when their rank is killed, against the time to recompute their requests."""

import asyncio
import os
import signal

from benchmarks.rig import Timed, Verdicts, deployed, random_prompt, session, until

STREAMS_PER_RANK = 8
PROMPT_TOKENS = 64
TOKENS_BEFORE = 24
ROUNDS = 3


async def begin(http, url, prompt_lengths, max_tokens):
    streams = [Timed(random_prompt(length), max_tokens) for length in prompt_lengths]
    return streams, asyncio.gather(*(stream.run(http, url) for stream in streams))


async def one_round(deployment):
    """Each port has its own rank: 0 keeps its streams and takes over those of 1."""
    survivor, victim = deployment.urls
    pid, usual = deployment.ranks()[1]["pid"], [PROMPT_TOKENS] * STREAMS_PER_RANK
    async with session() as http:
        staying, stayed = await begin(http, survivor, usual, 4 * TOKENS_BEFORE)
        moving, moved = await begin(http, victim, usual, 2 * TOKENS_BEFORE)
        await until(lambda: all(len(stream.tokens) >= TOKENS_BEFORE for stream in staying + moving))
        os.kill(pid, signal.SIGKILL)
        lengths = [PROMPT_TOKENS + len(stream.tokens) for stream in moving]
        await asyncio.gather(stayed, moved)
        pause = max(gap for stream in moving for gap in stream.gaps[TOKENS_BEFORE - 1 :])
        await asyncio.to_thread(deployment.wait_healed)

        # The same work without a fault: as many new tokens, on a rank that is as busy.
        staying, stayed = await begin(http, survivor, usual, 2 * TOKENS_BEFORE)
        await until(lambda: all(len(stream.tokens) >= TOKENS_BEFORE for stream in staying))
        fresh, computed = await begin(http, survivor, lengths, 8)
        await asyncio.gather(stayed, computed)
    return pause, max(stream.times[0] - stream.sent for stream in fresh)


def main():
    verdicts = Verdicts()
    with deployed("--dp", 2, "--multi-api-server") as deployment:
        for _ in range(ROUNDS):
            pause, recompute = asyncio.run(one_round(deployment))
            text = f"pause {pause:.2f} s, recomputing {recompute:.2f} s: {pause - recompute:+.2f} s"
            verdicts.check(pause <= recompute + 0.5, f"{text}; at most +0.5")
    verdicts.exit()


if __name__ == "__main__":
    main()
