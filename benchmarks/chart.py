"""Draws comparisons as an SVG: a bar for each median ratio, with its range and its target."""

from html import escape

WIDTH, LABELS, FIGURES = 860, 400, 60
ROW, HEADING, MARGIN = 26, 34, 14
MET, MISSED, UNTARGETED, INK = "#2a7ab9", "#d9772b", "#9aa5b1", "#1f2933"


def _text(x, y, text, **attributes):
    more = "".join(f' {name.replace("_", "-")}="{value}"' for name, value in attributes.items())
    return f'<text x="{x:.0f}" y="{y}"{more}>{escape(text)}</text>'


def _line(x1, y1, x2, y2, more=""):
    return f'<line x1="{x1:.1f}" y1="{y1}" x2="{x2:.1f}" y2="{y2}" stroke="{INK}"{more}/>'


def _panel(heading, comparisons, top):
    """Each has its own scale, which begins at 0."""
    longest = max(1, *(max(*each.ratios, each.row.target or 0) for each in comparisons))

    def x(ratio):
        return LABELS + ratio / longest * (WIDTH - LABELS - FIGURES - MARGIN)

    yield _text(MARGIN, top + 22, heading, font_weight="bold")
    yield _text(x(1), top + HEADING - 4, "1x", text_anchor="middle", font_size=11)
    for number, each in enumerate(comparisons):
        middle, target = top + HEADING + number * ROW + ROW // 2, each.row.target
        colour = UNTARGETED if target is None else MET if each.met else MISSED
        length = x(each.ratio) - LABELS
        yield _text(LABELS - 10, middle + 4, each.row.work, text_anchor="end")
        yield f'<rect x="{LABELS}" y="{middle - 8}" width="{length:.1f}" height="16" fill="{colour}"/>'
        yield _line(x(min(each.ratios)), middle, x(max(each.ratios)), middle)
        if target:
            yield _line(x(target), middle - 11, x(target), middle + 11, ' stroke-width="3"')
        yield _text(WIDTH - MARGIN, middle + 4, f"{each.ratio:.2f}x", text_anchor="end")
    yield _line(x(1), top + HEADING, x(1), top + HEADING + len(comparisons) * ROW, ' stroke-dasharray="2 3"')


def draw(comparisons):
    panels = {
        "Throughput against the peer: longer is better": [c for c in comparisons if c.row.more_is_better],
        "Time against the peer: shorter is better": [c for c in comparisons if not c.row.more_is_better],
    }
    parts, top = [], 0
    for heading, members in panels.items():
        if members:
            parts += _panel(heading, members, top)
            top += HEADING + len(members) * ROW
    key = "Bar: median ratio (blue meets its target, orange misses it). Thin line: range. Thick mark: target."
    parts.append(_text(MARGIN, top + 24, key, font_size=11))
    height = top + 24 + MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" viewBox="0 0 {WIDTH} {height}" '
            f'font-family="sans-serif" font-size="13" fill="{INK}">',
            f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )
