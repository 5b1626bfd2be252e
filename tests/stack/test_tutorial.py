"""Follows docs/tutorial.md at a terminal, from its second step on."""

import json
import os
import re
from pathlib import Path

from tests.support import eventually
from tests.support.cli import PROGRAM, Cli
from tests.support.terminal import on_a_terminal

BLOCK = re.compile(r"(?s)(?:as `(?P<file>[^`]+)`:\n\n)?```(?P<kind>\w+)\n(?P<body>.*?)```")


def test_the_tutorial_leads_to_a_scheduled_job_that_delivers(midwatch, upstreams):
    release = json.dumps({"tag_name": "v1.31.0", "html_url": "https://example.com/v1.31.0"})
    github, ntfy = upstreams.host().serve(lambda _: release), upstreams.host().serve()
    page = Path("docs/tutorial.md").read_text().replace("api.github.com", github.name)
    page = page.replace("YOUR-TOPIC", f"{ntfy.name}/topic")
    env = {"HOME": str(midwatch.folder), "PATH": f"{PROGRAM.parent}:{os.environ['PATH']}"}
    bash = Cli(midwatch.folder, midwatch.env | env, program="bash")

    shown = ""
    for block in BLOCK.finditer(page):
        if block["file"]:
            (bash.folder / block["file"]).write_text(block["body"])
        elif block["kind"] == "text":
            assert block["body"].rstrip() in shown
        elif block["kind"] == "sh":
            with on_a_terminal(bash, "-ec", f'{block["body"]}echo "ended in $PWD"') as screen:
                while screen.expect(r"\[y/N\]|ended in .*\r").endswith("]"):
                    screen.type("y\n")
                assert screen.finish() == 0
            shown = screen.text.replace("\r\n", "\n")
            bash.folder = Path(shown.rpartition("ended in ")[2].strip())

    [task] = midwatch.client.tasks.list()
    assert "07:00" in task["next_run_local"]
    eventually(lambda: ntfy.requests)
    [message] = ntfy.requests
    assert b"v1.31.0 is out" in message.body
