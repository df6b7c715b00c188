"""Prints rows as a table."""

from collections.abc import Iterable, Sequence

from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.table import Column, Table


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(
        *(Column(heading, overflow="fold") for heading in headings), box=SIMPLE_HEAD, show_edge=False
    )
    for row in rows:
        table.add_row(*map(str, row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 10_000  # one line per row, for grep
    console.print(table)
