"""Marks the tests that need a dockerd. They spend much of their time waiting for sandboxes, so
`./dev test` runs the others beside them."""

import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "sandboxed: needs dockerd and runsc")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "dockerd" in item.fixturenames:
            item.add_marker("sandboxed")
