"""Measures two sides in turn, and keeps the ratios in a JSON file."""

import argparse
import json
import os
import platform
import re
import signal
import statistics
import sys
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import psutil

from benchmarks.programs import NoMeasurement
from benchmarks.rig import Verdicts
from harness.deployment import ROOT

DEFAULT_RESULTS = ROOT / "build/benchmarks.json"


@dataclass(frozen=True)
class Row:
    """A ratio of ours to theirs. Without a target it is only reported."""

    work: str
    unit: str
    target: float | None
    more_is_better: bool = True


def _machine():
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {named[1] if named else platform.machine()}"


@dataclass(frozen=True)
class Comparison:
    row: Row
    ours: str
    theirs: str
    samples: dict[str, list[float]]  # by contender, one for each round that it ran in
    doubts: list[str] = field(default_factory=list)  # why the figure may not be trusted
    machine: str = field(default_factory=_machine)

    @property
    def ratios(self):
        return [a / b for a, b in zip(self.samples[self.ours], self.samples[self.theirs], strict=False)]

    @property
    def ratio(self):
        return statistics.median(self.ratios)

    @property
    def met(self):
        target = self.row.target
        return target is None or (self.ratio >= target if self.row.more_is_better else self.ratio <= target)

    @property
    def ratio_text(self):
        ratios = self.ratios
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}" if len(ratios) > 1 else "one round"
        return f"{self.ratio:.2f}x ({spread})"

    @property
    def target_text(self):
        bound = "at least" if self.row.more_is_better else "at most"
        return "none" if self.row.target is None else f"{bound} {self.row.target:g}"

    def side_text(self, name):
        return f"{statistics.median(self.samples[name]):,.1f} {self.row.unit}: {name}"


def take_turns(contenders, rounds, unit, narrow=lambda samples: samples):
    """`contenders` maps names to measurements. After the first round, `narrow` picks who goes on."""
    samples, order = {name: [] for name in contenders}, list(contenders)
    for number in range(1, rounds + 1):
        for name in order:
            samples[name].append(contenders[name]())
            print(f"  round {number}: {samples[name][-1]:8.1f} {unit}  {name}", flush=True)
        # Reversed, so that a machine which drifts favours neither side.
        order = [name for name in reversed(order) if number > 1 or name in narrow(samples)]
    return samples


def load(path):
    stored = json.loads(path.read_text()) if path.exists() else []
    return [Comparison(**{**entry, "row": Row(**entry["row"])}) for entry in stored]


class Results:
    """Prints and stores each comparison as it comes, in place of an earlier one of its row."""

    def __init__(self, path):
        self._path = path
        self._kept = {each.row.work: each for each in load(path)}
        self._verdicts = Verdicts()
        self._doubts = []
        shares, cores = psutil.cpu_percent(1, percpu=True), os.sched_getaffinity(0)
        if (busy := sum(shares[core] for core in cores) / len(cores)) > 20:
            self._doubts.append(f"other programs kept the cores {busy:.0f}% busy")
            print(f"warning: {self._doubts[0]}", flush=True)

    def add(self, comparison):
        self._kept[comparison.row.work] = c = replace(comparison, doubts=self._doubts + comparison.doubts)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.write_text(json.dumps(list(map(asdict, self._kept.values())), indent=1))
        sides = f"{c.side_text(c.ours)}, against {c.side_text(c.theirs)}"
        self._verdicts.check(c.met, f"{c.row.work}: {c.ratio_text}; target {c.target_text}; {sides}")

    def measure(self, name, compare):
        """`compare` gives a list of comparisons. A row that fails does not cost the later ones."""
        try:
            for comparison in compare():
                self.add(comparison)
        except (NoMeasurement, AssertionError) as error:  # the latter from a deployment that did not start
            self._verdicts.check(False, f"{name}: {error}")

    def exit(self):
        self._verdicts.exit()


def _positive(text):
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("expected a whole number above 0")
    return int(text)


def make_parser(about, rows, programs):
    # As an exception, so that the servers are stopped on the way out.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    parser = argparse.ArgumentParser(description=about)
    add = parser.add_argument
    add("--rows", nargs="+", choices=rows, default=list(rows), metavar="ROW", help=", ".join(rows))
    add("--rounds", type=_positive, default=3, metavar="N", help="default: 3")
    add("--results", type=Path, default=DEFAULT_RESULTS, metavar="FILE", help="default: %(default)s")
    for program in programs:
        program.add_flag(parser)
    return parser
