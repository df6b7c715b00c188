"""The built-in engine alone, in this process, against the machine's limits of memory and arithmetic."""

import argparse
import math
import operator
import os
import random
import statistics
import time
from dataclasses import dataclass

from benchmarks import limits
from benchmarks.rig import REAL_MODEL, random_prompt
from fastdeploy_dp.checkpoint.download import fetch_model
from fastdeploy_dp.checkpoint.model_spec import read_spec
from fastdeploy_dp.engine.kernels.cpu.attention import AttentionGeometry
from fastdeploy_dp.engine.kernels.cpu.jit import host_target
from fastdeploy_dp.engine.kernels.cpu.tiles import PanelPacking
from fastdeploy_dp.engine.weights import Weights
from harness.engine import request, start_engine

DECODE_STEPS = 32
KV_TOKENS = 1 << 14


@dataclass(frozen=True)
class Workload:
    label: str
    streams: int
    context: int  # tokens per stream: the average while decoding, or the prompt's length in a prefill
    decodes: bool = True


WORKLOADS = {
    "single": Workload("Decode, 1 stream at 96 tokens", 1, 96),
    "streams": Workload("Decode, 16 streams at 192", 16, 192),
    "context": Workload("Decode, 4 streams at 2,048", 4, 2048),
    "prefill": Workload("Prefill of 1,024", 1, 1024, decodes=False),
}


class Costs:
    """The minimum bytes that a step must read, and operations that it must compute, in the engine's formats.

    A step reads only the experts that its tokens use. Their number is what even, independent routing gives.
    """

    def __init__(self, folder, int8):
        self._spec = spec = read_spec(folder)
        matrices = Weights(folder, spec).matrices
        packing = PanelPacking.choose(host_target(), "auto", int8, matrices["embedding"].dtype)
        self._attention = AttentionGeometry(spec, host_target(), packing.bfloat16).products
        self._products = packing.products(matrices["embedding"])
        head = matrices.pop("head", matrices["embedding"])
        del matrices["embedding"]
        experts = [matrix for matrix in matrices.values() if matrix.expert is not None]
        others = [matrix for matrix in matrices.values() if matrix.expert is None]

        def weights(group):
            return sum(math.prod(matrix.shape) for matrix in group)

        def size(group):
            return sum(dtype.itemsize * math.prod(shape) for dtype, shape in map(packing.layout, group))

        self._used_by_a_token = spec.experts.per_token / spec.experts.count if spec.experts else 0
        self._head_weights = weights([head])
        self._layer_weights = weights(others) + weights(experts) * self._used_by_a_token
        self._weight_bytes, self._expert_bytes = size([head, *others]), size(experts)

    def bytes(self, work):
        used = 1 - (1 - self._used_by_a_token) ** (work.streams if work.decodes else work.context)
        kv_bytes = work.streams * work.context * self._spec.kv_bytes_per_token / self._attention.group
        return self._weight_bytes + used * self._expert_bytes + kv_bytes

    def operations(self, work):
        """Those of the matrices, and those of attention."""
        spec = self._spec
        tokens, past = (1, work.context) if work.decodes else (work.context, work.context / 2)
        attention = tokens * 2 * spec.layers * spec.heads * spec.head_dim * past
        return [
            2 * work.streams * each for each in (tokens * self._layer_weights + self._head_weights, attention)
        ]

    def measure_limits(self, threads):
        """Bytes a second, and then operations a second for each kind of `operations`."""
        rates = (limits.operations_per_second(threads, each) for each in (self._products, self._attention))
        found = limits.bytes_per_second(threads), *rates
        print(
            "Limits: {:.1f} GB/s; {:.0f} G operations a second in matrices, {:.0f} in attention".format(
                *(each / 1e9 for each in found)
            )
        )
        return found

    def least_seconds(self, work, bandwidth, *rates):
        """For the step's bytes, and for its arithmetic."""
        return self.bytes(work) / bandwidth, sum(map(operator.truediv, self.operations(work), rates))


def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def prefill_seconds(engine, work):
    def compute():
        engine.add(0, request(random_prompt(work.context), 1))
        while engine.has_work:
            engine.step()

    return statistics.median(timed(compute) for _ in range(3))


def decode_seconds(engine, work):
    # Shorten the prompts by what the first streams decode while the others are still in prefill.
    length = work.context - DECODE_STEPS // 2 - work.streams * work.context // 512
    for key in range(work.streams):
        # Nothing is shared between the streams, so each reads a KV cache of its own.
        engine.add(key, request(random_prompt(length), KV_TOKENS))
    while len(engine.step()) < work.streams:
        pass
    seconds = statistics.median(timed(engine.step) for _ in range(DECODE_STEPS))
    for key in range(work.streams):
        engine.abort(key)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--quantization", choices=["int8"])
    args = parser.parse_args()
    random.seed(0)
    folder = fetch_model(args.model, "main")
    settings = {"threads": args.threads, "quantization": args.quantization, "kv_cache_tokens": KV_TOKENS}
    engine = start_engine(folder, on_phase=lambda phase: None, speculative_tokens=0, **settings)
    costs = Costs(folder, bool(args.quantization))
    machine = costs.measure_limits(args.threads)
    print("| Work | tok/s | Of the bandwidth | Of the arithmetic |\n|---|---|---|---|")
    for work in map(WORKLOADS.get, args.rows):
        seconds = (decode_seconds if work.decodes else prefill_seconds)(engine, work)
        tokens = work.streams if work.decodes else work.context
        shares = [least / seconds for least in costs.least_seconds(work, *machine)]
        print(f"| {work.label} | {tokens / seconds:.0f} | {shares[0]:.0%} | {shares[1]:.0%} |", flush=True)


if __name__ == "__main__":
    main()
