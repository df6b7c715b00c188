"""Start a child, tie it to its parent, keep its log and end its whole tree."""
