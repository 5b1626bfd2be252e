"""Temporal, MinIO or dockerd dies while a job runs, or all of them at once."""

import pytest

from tests.faults.trial import SERVICES, Trial


@pytest.mark.parametrize("part", SERVICES)
def test_a_run_survives_a_restart_of(part, stack, midwatch):
    [record] = Trial(stack, midwatch.client).during_jobs(lambda: stack.restart(part))
    assert record["attempts"] == 1


def test_up_after_a_power_cut_runs_the_lost_job_again(stack, midwatch):
    def power_cut():
        stack.cut_power()
        stack.up()

    [record] = Trial(stack, midwatch.client).during_jobs(power_cut)
    assert record["attempts"] == 2
