"""Prints rows as a table."""

from collections.abc import Iterable, Sequence

from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from fastdeploy_dp.procs.logs import printable


def make_console() -> Console:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 10_000  # one line per row, for grep
    return console


def make_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A `Text` cell keeps its style. Any other cell is untrusted, so its control characters are escaped."""
    columns = (Column(heading, overflow="fold") for heading in headings)
    table = Table(*columns, box=SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(printable(str(cell))) for cell in row))
    return table


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    make_console().print(make_table(headings, rows))
