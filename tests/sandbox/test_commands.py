"""The sandbox as an operator and an owner meet it, on the real stack."""

import sqlalchemy as sa

from midwatch.records.audit import audit


def test_a_task_runs_in_the_operators_image_and_its_calls_are_audited(stack, midwatch, tmp_path):
    folder = tmp_path / "tools"
    folder.mkdir()
    # As an editor on Windows saves it.
    recipe = "\ufeffFROM midwatch-base\r\nRUN echo baked > /baked\r\n"
    (folder / "Dockerfile").write_bytes(recipe.encode())
    built = stack.cli("image", "build", "tools", folder, json=True)
    assert built in stack.cli("image", "ls", json=True)
    assert "default" in stack.cli("image", "ls").stdout
    assert "no Dockerfile" in stack.cli("image", "build", "x", tmp_path / "none", code=1).stderr

    record = midwatch("run", midwatch.task(image="tools", command="cp /baked copy"), json=True)
    assert (record["image_id"], record["files"]["added"]) == (built["id"], 1)
    with stack.ctx.db.read() as tx:
        query = sa.select(audit.c.kind, audit.c.detail).where(audit.c.run_id == record["id"])
        entries = tx.execute(query.order_by(audit.c.seq)).all()
    calls = [(kind, detail) for kind, detail in entries if kind.startswith("syscall.")]
    assert [(kind, detail.get("program"), detail.get("path")) for kind, detail in calls] == [
        ("syscall.exec", "/usr/bin/bash", None),
        ("syscall.exec", "/usr/bin/cp", None),
        ("syscall.write", "cp", "/workspace/copy"),
        ("syscall.totals", None, None),
    ]
