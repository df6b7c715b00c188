"""`status`: a look at a running deployment."""

import asyncio
import json

from fastdeploy_dp.cli.operate import add_url, chosen_launcher
from fastdeploy_dp.cli.parser import Parser, add_switch, is_on
from fastdeploy_dp.cli.tables import print_table
from fastdeploy_dp.client.control import urls_of
from fastdeploy_dp.ipc import control
from fastdeploy_dp.ipc.messages import Load


def status(parser: Parser, argv: list[str]) -> int:
    add_url(parser)
    add_switch(parser, "json", "print JSON")
    args = parser.read(argv)
    as_json = is_on(args, "json")
    description = asyncio.run(chosen_launcher(args).describe())
    membership = description.membership
    ranks = [_rank(member, description.loads.get(member.rank, Load())) for member in membership.members]
    model = membership.names[0] if membership.names else None
    if as_json:
        servers = [{"pid": s.pid, "port": s.port, "restarts": s.restarts} for s in membership.api_servers]
        overview = {"pid": description.pid, "stage": membership.stage, "model": model}
        places = {"urls": urls_of(description), "log_dir": description.log_dir}
        print(json.dumps({**overview, **places, "ranks": ranks, "api_servers": servers}, indent=2))
        return 0
    print(f"{model or 'the deployment'} is {membership.stage} at {' '.join(urls_of(description))}")
    print(f"launcher pid {description.pid}, logs in {description.log_dir}\n")
    columns = ("rank", "role", "state", "pid", "restarts", "running", "waiting", "last_error")
    rows = (["-" if rank[column] is None else rank[column] for column in columns] for rank in ranks)
    print_table([column.replace("_", " ") for column in columns], rows)
    return 0


def _rank(member: control.Member, load: Load) -> dict[str, object]:
    names = ("rank", "role", "state", "pid", "devices", "group", "restarts", "last_error")
    counts = {"running": load.running, "waiting": load.waiting, "kv_blocks_used": load.kv_blocks_used}
    return {name: getattr(member, name) for name in names} | counts
