"""What the check of a grammar finds."""

import msgspec


class Verdict(msgspec.Struct, frozen=True, omit_defaults=True):
    problem: str = ""  # why the grammar is refused; empty if it is not
    rule: str = ""  # the rule whose schema has the problem, if one has
    place: str = ""  # of the keyword in that schema, as in properties.to.pattern
    replacement: str = ""  # the grammar to use instead, if keywords had to be left out
