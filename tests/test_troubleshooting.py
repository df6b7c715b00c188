import ast
import re

from harness.deployment import ROOT


def test_every_message_on_the_troubleshooting_page_is_in_the_source():
    nodes = (
        n for file in (ROOT / "fastdeploy_dp").rglob("*.py") for n in ast.walk(ast.parse(file.read_text()))
    )
    source = "\n".join(n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str))
    page = (ROOT / "docs/troubleshooting.md").read_text()
    rows = [row for table in page.split("\n\n") if table.startswith("| Message") for row in table.split("\n")]
    messages = [message for row in rows for message in re.findall("`(.+?)`", row.partition(" | ")[0])]
    assert messages
    assert [part for message in messages for part in message.split(" … ") if part not in source] == []
