import os
import pty
from contextlib import contextmanager, suppress


@contextmanager
def at_a_terminal(cli, *arguments):
    """Gives what the command printed up to its question, and a function that answers it."""
    ours, theirs = pty.openpty()
    with cli.start(*arguments, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)

        def read_until(mark):
            screen = b""
            with suppress(OSError):  # The command has ended.
                while mark not in screen:
                    screen += os.read(ours, 65536)
            return screen.decode()

        def answer(word):
            os.write(ours, f"{word}\n".encode())
            return read_until(b"\0"), process.wait()

        try:
            yield read_until(b"[y/N]"), answer
        finally:
            os.close(ours)


def test_an_agent_skills_folder_is_reviewed_as_it_is(owner):
    skill = owner.folder / "pdf-forms"
    files = {
        "SKILL.md": "---\nname: pdf-forms\ndescription: Fills in forms.\n---\nRun the script.\n",
        "scripts/fill.py": "print('filled')\n",
        "references/FORMS.md": "See https://www.example.org/forms.\n",
    }
    for name, text in files.items():
        (skill / name).parent.mkdir(parents=True, exist_ok=True)
        (skill / name).write_text(text)
    owner.client.tasks.apply(
        {"forms": {"skill": skill, "command": "python3 /skill/scripts/fill.py"}}
    )

    shown = owner("review", "forms").stdout
    for name, text in files.items():
        assert f"/skill/{name}" in shown
        assert all(f"│ {line}\n" in shown for line in text.splitlines())
    assert "Its SKILL.md says: Fills in forms." in shown
    assert "Red flags: none" in shown
    assert "--digest" in owner("approve", "forms", code=1).stderr
    shortened = owner("approve", "forms", "--digest", shown.split()[-1][:-1], code=1)
    assert "not the whole digest" in shortened.stderr
    owner("approve", "forms", "--digest", shown.split()[-1])

    (skill / "scripts/fill.py").write_text("print('changed')\n")
    owner.client.tasks.apply(
        {"forms": {"skill": skill, "command": "python3 /skill/scripts/fill.py"}}
    )
    changed = owner("review", "forms").stdout
    assert "│ -print('filled')\n      │ +print('changed')" in changed
    assert "the approved revision keeps running" in changed
    assert owner("revoke", "forms", json=True)["approved_digest"] is None


def test_approve_asks_at_a_terminal_and_binds_to_what_it_showed(owner):
    def apply(command):
        return owner.client.tasks.apply({"job": {"command": command}})[0]["digest"]

    def approved():
        return owner.client.tasks.get("job")["approved_digest"]

    apply("rm -r out # \x1b[2K\x1b]0;title\x07")
    with at_a_terminal(owner, "approve", "job") as (screen, answer):
        assert "rm -r out # <U+001B>[2K<U+001B>]0;title<U+0007>" in screen
        assert (answer("")[1], approved()) == (1, None)

    with at_a_terminal(owner, "approve", "job") as (_, answer):
        digest = apply("echo swapped")
        assert (answer("y")[1], approved()) == (1, None)

    with at_a_terminal(owner, "approve", "job") as (_, answer):
        assert (answer("y")[1], approved()) == (0, digest)
