"""The rows of `benchmarks.peers` on a mixture-of-experts model, beside the limits of the machine."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import peers
from benchmarks.comparisons import DEFAULT_RESULTS, load, make_parser
from benchmarks.contenders import Contenders, replica_counts
from benchmarks.programs import LLAMA_SERVER, VLLM, NoMeasurement
from benchmarks.publish import table

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TARGETS = {"single": 1.5, "streams": 1.6, "prefill": 1.3}
WORKS = {name: replace(peers.WORKS[name], target=target) for name, target in TARGETS.items()}
ROWS = {
    **{name: partial(peers.engines, work) for name, work in WORKS.items()},
    **{f"int8-{name}": partial(peers.int8, work) for name, work in WORKS.items()},
}


class MoeContenders(Contenders):
    model = MODEL

    def __init__(self, *arguments, gguf_files):
        super().__init__(*arguments)
        self._gguf_files = gguf_files

    def gguf(self, kind):
        if not ((path := self._gguf_files[kind]) and path.is_file()):
            raise NoMeasurement(
                f"--{kind} must name a GGUF file; make it with llama.cpp's "
                f"`convert_hf_to_gguf.py {self._folder} --outtype {kind} --outfile FILE`"
            )
        return path.resolve()

    def llamas(self, work, kind):
        """A round takes minutes, so each row has only the settings that led an earlier search."""
        if not self.llama_server:
            return []
        self.gguf(kind)  # a missing file is reported before the other sides have run
        if work.streams == 1:
            return [self._llama(1, kind, 1, "-fa on")]
        per_core = replica_counts(work.streams)[-1]
        counts = [per_core] if work.output_tokens == 1 else sorted({1, per_core})
        return [self._llama(work.streams, kind, count, "-fa on -kvu -ub 2048") for count in counts]


def main():
    parser = make_parser(__doc__, ROWS, [LLAMA_SERVER, VLLM])
    parser.set_defaults(results=DEFAULT_RESULTS.with_stem("benchmarks-moe"))
    for kind in ("f16", "q8_0"):
        parser.add_argument(
            f"--{kind}", type=Path, metavar="FILE", help=f"the model as a {kind.upper()} GGUF"
        )
    args = parser.parse_args()
    results = peers.measure(
        args, ROWS, partial(MoeContenders, gguf_files={"f16": args.f16, "q8_0": args.q8_0})
    )
    if comparisons := load(args.results):
        print(f"\n{table(comparisons)}")
        peers.print_limits(comparisons, MODEL)
    results.exit()


if __name__ == "__main__":
    main()
