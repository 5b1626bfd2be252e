"""Sorts the tests into groups. Those with sandboxes mostly wait, so `./dev test` runs all three at
once: `-m disruptive`, `-m sandboxed` on a dockerd of its own, and the rest."""

import pytest

SPARE_DOCKERD = "spare"

_DISRUPTIVE = {"faults", "hosts", "stack"}


def pytest_addoption(parser):
    parser.addoption(
        "--dockerd",
        default="first",
        help="name of the dockerd to use; each serves one run at a time",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "disruptive: starts, stops or kills parts of a stack")
    config.addinivalue_line("markers", "sandboxed: any other test that needs dockerd and runsc")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "dockerd" in item.fixturenames:
            item.add_marker("disruptive" if item.path.parent.name in _DISRUPTIVE else "sandboxed")
