import itertools
import random

from harness.deployment import wait_for

_seeds = itertools.count()


def fresh_prompt(length):
    """One that shares no block with any other."""
    generator = random.Random(next(_seeds))
    return [generator.randrange(256) for _ in range(length)]


def wait_until_all_blocks_are_free(deployment):
    wait_for(lambda: not deployment.total("kv_blocks_used"), 30)
