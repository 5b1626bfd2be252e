"""A backfill outlasts its terminal and the whole stack."""

from contextlib import closing

from tests.support import eventually
from tests.support.terminal import on_a_terminal


def test_it_goes_on_after_its_command_and_the_stack_have_ended(new_stack, tmp_path):
    stack = new_stack()
    with closing(stack.new_tenant(tmp_path)) as midwatch:
        task, runs = midwatch.task(command="sleep 1"), midwatch.client.runs
        days = ("backfill", task, "--from", "2024-03-01", "--to", "2024-03-05")
        with on_a_terminal(midwatch, *days) as screen:
            screen.expect(r"\[#{6}-{24}\] 1 of 5")
            screen.process.kill()
        assert len(runs.list(status="succeeded")) < 5
        stack.down()
        stack.up()
    with closing(stack.cli_for("owner", midwatch.tenant)) as midwatch:
        runs = midwatch.client.runs
        eventually(lambda: len(runs.list(status="succeeded")) == 5, timeout=120)
        assert sorted(run["scheduled_for"][:10] for run in runs.list()) == [
            f"2024-03-0{day}" for day in range(1, 6)
        ]
