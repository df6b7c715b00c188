from hypothesis import given, settings
from hypothesis import strategies as st

from fastdeploy_dp.cache.block_pool import BlockPool
from fastdeploy_dp.engine.scheduler import Scheduler, Sequence
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE, blocks_for
from fastdeploy_dp.ipc.messages import Sampling


class Simulation:
    """Stands in for the model: a slot holds the whole context that its keys would be computed from."""

    def __init__(self, blocks, max_seqs=8, budget=64):
        self.scheduler = Scheduler(BlockPool(blocks), max_seqs=max_seqs, max_batched_tokens=budget)
        self.slots = {}
        self.ended = []

    def add(self, key, prompt, max_tokens, salt=""):
        self.scheduler.add(Sequence(key, list(prompt), len(prompt), Sampling(max_tokens), salt))

    def step(self):
        chunks = self.scheduler.schedule()
        for chunk in chunks:
            sequence = chunk.sequence
            for position in range(chunk.stop):
                slot = sequence.blocks[position // BLOCK_SIZE], position % BLOCK_SIZE
                context = sequence.salt, bytes(sequence.tokens[: position + 1])
                if position >= chunk.start:
                    self.slots[slot] = context
                assert self.slots[slot] == context
            self.scheduler.complete(chunk)
            if not sequence.pending:
                sequence.tokens.append(sequence.tokens[-1])
                if sequence.generated == sequence.sampling.max_tokens:
                    self.scheduler.remove(sequence.key)
                    self.ended.append(sequence.key)
        return [(chunk.sequence.key, len(chunk)) for chunk in chunks]


def test_decodes_go_before_prompts_which_are_cut_to_the_budget():
    simulation = Simulation(blocks=20, budget=32)
    simulation.add(0, [1] * 4, 9)
    simulation.add(1, [2] * 70, 9)
    simulation.add(2, [3] * 30, 9)
    assert [simulation.step() for _ in range(4)] == [
        [(0, 4), (1, 28)],
        [(0, 1), (1, 31)],
        [(0, 1), (1, 11), (2, 20)],
        [(0, 1), (1, 1), (2, 10)],
    ]


def test_the_youngest_is_preempted_and_is_first_in_line_again():
    simulation = Simulation(blocks=4, max_seqs=2)
    for key in range(3):
        simulation.add(key, [key] * 16, 40)
    while len(simulation.step()) == 2:
        pass
    assert (list(simulation.scheduler.running), list(simulation.scheduler.waiting)) == ([0], [1, 2])


def test_a_short_request_does_not_overtake_one_that_waits_for_blocks():
    simulation = Simulation(blocks=6)
    for key, length in enumerate((40, 80, 1)):
        simulation.add(key, [key] * length, 3)
    assert simulation.step() == [(0, 40)]


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(
    requests=st.lists(
        st.tuples(st.integers(0, 1), st.integers(1, 60), st.integers(1, 40), st.sampled_from(["", "s"])),
        min_size=1,
        max_size=8,
    ),
    spare=st.integers(0, 6),
    max_seqs=st.integers(1, 6),
    budget=st.integers(1, 70),
    aborts=st.dictionaries(st.integers(0, 60), st.integers(0, 7), max_size=3),
)
def test_every_request_ends_within_the_limits_and_reads_only_its_own_context(
    requests, spare, max_seqs, budget, aborts
):
    size = max(blocks_for(length + new) for _, length, new, _ in requests) + spare
    simulation = Simulation(size, max_seqs, budget)
    scheduler = simulation.scheduler
    for number in range(2000):
        if number < len(requests):
            token, length, new, salt = requests[number]
            simulation.add(number, [token] * length, new, salt)
        if number in aborts:
            scheduler.remove(aborts[number])
        if not scheduler.running and not scheduler.waiting:
            if number >= len(requests):
                break
            continue
        assert 0 < sum(count for _, count in simulation.step()) <= budget
        assert len(scheduler.running) <= max_seqs
        assert scheduler.pool.used == len({b for s in scheduler.running.values() for b in s.blocks})
    assert len(simulation.ended) == len(set(simulation.ended))
    assert set(simulation.ended) >= set(range(len(requests))) - set(aborts.values())
    assert scheduler.pool.used == 0
