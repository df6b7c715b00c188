"""The limit on open files, which shells commonly keep at 1,024 until a process asks for more."""

import resource

# An API server keeps descriptors in reserve: for its own files and helpers, and for each rank's link.
RESERVED_FILES = 64
RESERVED_FILES_PER_RANK = 4
IDLE_CONNECTIONS = 32  # requests may not take this many of its connections, so health probes find room
MAX_CONNECTIONS = 1 << 16  # each costs memory too


def take_open_file_limit() -> int:
    """Raises this process's soft limit to its hard limit, at most about a million, and returns it."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = min(hard, 1 << 20)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return limit


def connection_limit(ranks: int, max_concurrency: int, *, has_external_engine: bool) -> int:
    """How many clients' connections an API server may hold, under this process's limit on open files."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    available = files - RESERVED_FILES - RESERVED_FILES_PER_RANK * ranks
    if has_external_engine:  # a request may also be connected to a prefill and a decode engine
        available //= 3
    return min(max(available, IDLE_CONNECTIONS + 1), max(MAX_CONNECTIONS, 2 * max_concurrency))
