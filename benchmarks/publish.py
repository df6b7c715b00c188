"""Writes the results of `peers` and `gateway` into docs/benchmarks.md, as a chart and a table."""

import argparse
import re
from pathlib import Path

from benchmarks.chart import draw
from benchmarks.comparisons import DEFAULT_RESULTS, load
from harness.deployment import ROOT

PAGE, CHART = ROOT / "docs/benchmarks.md", ROOT / "docs/benchmarks.svg"
GENERATED = re.compile(r"(?<=<!-- benchmarks.publish -->\n).*?(?=<!-- end -->)", re.DOTALL)


def _table_row(c):
    ratio = c.ratio_text if c.met else f"**{c.ratio_text}, missed**"
    cells = [c.row.work, c.side_text(c.ours), c.side_text(c.theirs), ratio, len(c.ratios), c.target_text]
    return f"| {' | '.join(map(str, cells))} |"


def table(comparisons):
    lines = ["| Work | Ours | Against | Ratio (range) | Rounds | Target |", "|---|---|---|---|---|---|"]
    return "\n".join([*lines, *map(_table_row, comparisons), ""])


def section(comparisons):
    machines = "; ".join(sorted({each.machine for each in comparisons}))
    return (
        f"![The ratios of the table below]({CHART.name})\n\nMeasured on {machines}.\n\n{table(comparisons)}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=DEFAULT_RESULTS, help="default: %(default)s")
    path, sound = parser.parse_args().results, []
    for each in load(path):
        if each.doubts:
            print(f"left out {each.row.work}: {'; '.join(each.doubts)}")
        else:
            sound.append(each)
    if not sound:
        raise SystemExit(f"{path} has nothing to publish; run `make bench` on an idle machine")
    CHART.write_text(draw(sound))
    PAGE.write_text(GENERATED.sub(lambda _: section(sound), PAGE.read_text()))
    print(f"wrote {len(sound)} rows to {PAGE} and {CHART}")


if __name__ == "__main__":
    main()
