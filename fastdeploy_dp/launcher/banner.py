"""What the launcher prints once it serves."""

import json
import shlex


def banner(name: str, ranks: int, urls: list[str], *, has_key: bool) -> str:
    body = {"model": name, "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}
    key = ' -H "Authorization: Bearer $FD_DP_API_KEY"' if has_key else ""
    return (
        f"\nServing {name} with {ranks} rank{'s' * (ranks != 1)} at {' '.join(urls)}\n\n"
        f"curl --noproxy '*' {shlex.quote(urls[0] + '/v1/chat/completions')}{key} "
        f"-H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))}\n"
    )
