import json
import subprocess
import sys

import pytest

PROGRAM = """
import logging, os, structlog
from midwatch.settings import Settings
from midwatch.telemetry import logs

def fail(key):
    raise ValueError("two\\nlines")

logs.configure(Settings(log_format=os.environ["FORMAT"]))
with structlog.contextvars.bound_contextvars(run_id="r1"):
    structlog.get_logger().info("ours", count=2)
    logging.getLogger("library").warning("theirs %s", "too")
    logging.getLogger("httpx").info("POST https://hooks.test/%s", os.environ["KEY"])
    for logger in (structlog.get_logger(), logging.getLogger("library")):
        try:
            fail(os.environ["KEY"])
        except ValueError:
            logger.exception("failed")
structlog.get_logger().info("outside")
"""


def logged(log_format):
    env = {"FORMAT": log_format, "KEY": "sk-secret", "MIDWATCH_HOME": "/nonexistent"}
    argv = [sys.executable, "-c", PROGRAM]
    return subprocess.run(argv, env=env, capture_output=True, text=True, check=True).stderr


def test_every_line_is_json_and_carries_the_run_that_it_belongs_to():
    lines = [json.loads(line) for line in logged("json").splitlines()]
    assert [(line["event"], line["level"], line.get("run_id")) for line in lines] == [
        ("ours", "info", "r1"),
        ("theirs too", "warning", "r1"),
        ("failed", "error", "r1"),
        ("failed", "error", "r1"),
        ("outside", "info", None),
    ]


@pytest.mark.parametrize("log_format", ["json", "text"])
def test_neither_local_variables_nor_requested_urls_are_logged(log_format):
    text = logged(log_format)
    assert text.count("ValueError: two") == 2
    assert "sk-secret" not in text
