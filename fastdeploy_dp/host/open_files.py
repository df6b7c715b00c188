"""The limit on open files, which shells commonly keep at 1,024 until a process asks for more."""

import resource


def take_open_file_limit() -> int:
    """Raises this process's soft limit to its hard limit, at most about a million, and returns it."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = min(hard, 1 << 20)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return limit
