"""The limit on open files, which shells commonly keep at 1,024 until a process asks for more."""

import resource


def take_open_file_limit() -> int:
    """Raises this process's soft limit to its hard limit, at most about a million, and returns it."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = min(hard, 1 << 20)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return limit


def direct_stream_limit() -> int:
    """How many streams an API server may read from engines itself. Each takes a second descriptor.

    It has only one core, so beyond a few hundred it is better to leave that work to the ranks' cores.
    """
    return min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 16, 512)
