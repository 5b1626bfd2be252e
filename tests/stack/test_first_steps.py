"""`init` and `login`."""

import re

from tests.support.cli import Cli


def test_the_starter_runs_as_it_is_and_applies_with_its_schedule_switched_on(midwatch):
    midwatch("init", env={"TZ": "Europe/Berlin"})
    [task] = midwatch("apply", json=True)
    midwatch("approve", "hello", "--digest", task["digest"])
    assert midwatch("run", "hello", json=True)["files"]["added"] == 1

    path = midwatch.folder / "midwatch.yaml"
    path.write_text(re.sub(r"# (schedule|timezone):", r"\1:", path.read_text()))
    assert "timezone: Europe/Berlin" in path.read_text()
    assert midwatch("apply", json=True)[0]["digest"] != task["digest"]


def test_init_overwrites_nothing_and_leaves_no_half_of_the_starter(tmp_path):
    (tmp_path / "midwatch.yaml").write_text("mine")
    assert "exists already" in Cli(tmp_path, {})("init", code=1).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_login_saves_only_a_key_that_the_server_takes(midwatch, tmp_path):
    url, key = midwatch.env["MIDWATCH_URL"], midwatch.env["MIDWATCH_API_KEY"]
    laptop = Cli(tmp_path, {"MIDWATCH_HOME": str(tmp_path / "laptop")})
    assert "unknown" in laptop("login", url, input="mw_wrong\n", code=1).stderr
    assert "No API key" in laptop("login", url, code=1).stderr
    assert not (tmp_path / "laptop").exists()
    laptop("login", f"{url}/", input=f"{key}\r\n".encode("utf-16"), text=False)
    assert laptop("tasks", json=True) == []
