"""What a client with no dockerd learns of the hosts' images."""

from tests.support.hosts import beat


def test_apply_warns_of_an_image_that_image_ls_does_not_list(ctx, owner, tmp_path):
    beat(ctx, "far")
    listed = owner("image", "ls", json=True)
    assert [(each["name"], each["host"]) for each in listed] == [("default", "far")]

    (tmp_path / "midwatch.yaml").write_text("tasks:\n  report: {command: date, image: reports}\n")
    applied = owner("apply")
    assert "No host has the image reports" in applied.stdout + applied.stderr
