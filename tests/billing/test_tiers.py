from datetime import timedelta
from decimal import Decimal

import pytest

from midwatch.model.billing.tiers import BUILT_IN, Tier, check_task, parse_tiers
from midwatch.model.errors import Invalid, OverLimit
from midwatch.model.task import TaskSpec
from midwatch.model.units import GiB
from midwatch.service.billing import tiers
from midwatch.service.tenants import accounts

TEAM = """\
[team]
runs_per_month = 1_000
concurrent_runs = 3
max_timeout = "1h30m"
max_memory = "1GiB"
cpus = "1.5"
disk = "10GB"
shared_spend_per_month = 0.10
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(settings, tiers_file, encoding):
    tiers_file.write_bytes(TEAM.replace("\n", "\r\n").encode(encoding))
    team = Tier(
        name="team",
        runs_per_month=1000,
        concurrent_runs=3,
        max_timeout=timedelta(minutes=90),
        max_memory=GiB,
        cpus=1.5,
        disk=10**10,
        storage=None,
        shared_spend_per_month=Decimal("0.1"),
    )
    assert tiers.load(settings) == {"team": team}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "defines no tier"),
        ("[a]\nmax_timeout = 10m", "not valid TOML.*line 2.*quotes"),
        ("runs_per_month = 1", "outside any tier"),
        ("[a]\nruns_per_mont = 1", "did you mean runs_per_month"),
        ("[a]\nname = 'b'", "'name' is not a limit"),
        ("['a b']", "not a valid tier name"),
        ("[a]\nruns_per_month = true", r"\[a\], runs_per_month: it should be a valid integer"),
        ("[a]\nruns_per_month = -1", "leave it out for no limit"),
        ("[a]\nconcurrent_runs = 0", "concurrent_runs: it should be greater"),
        ("[a]\nmax_timeout = 600", "'600' is not a duration"),
        ("[a]\nmax_memory = 512", "'512' is not a size"),
        ("[a]\nstorage = '1 gig'", "is not a size"),
        ("[a]\ncpus = nan", "cpus"),
        ("[a]\nshared_spend_per_month = '$5'", "shared_spend_per_month"),
    ],
)
def test_a_fault_in_the_file_is_named(text, message):
    with pytest.raises(Invalid, match=f"^tiers.toml.*{message}"):
        parse_tiers(text, "tiers.toml")


def test_a_task_may_ask_for_exactly_its_tier_and_no_more():
    free = BUILT_IN["free"]
    check_task(free, TaskSpec(command="true", timeout="10m", memory="512MiB"))
    check_task(Tier(name="any"), TaskSpec(command="true", timeout="52w", memory="1TiB"))
    with pytest.raises(OverLimit, match="10m1s is over the free tier's max_timeout of 10m"):
        check_task(free, TaskSpec(command="true", timeout="601s"))
    with pytest.raises(OverLimit, match="513MiB is over the free tier's max_memory of 512MiB"):
        check_task(free, TaskSpec(command="true", memory="513MiB"))


def test_an_edit_applies_at_once_and_a_broken_one_changes_nothing(ctx, operator, tiers_file):
    assert tiers.tier_named(ctx, "small").runs_per_month == 5
    tiers_file.write_text("[small]\nruns_per_month = 6\n")
    assert tiers.tier_named(ctx, "small").runs_per_month == 6
    with pytest.raises(OverLimit, match="large is no longer in the tiers file"):
        tiers.tier_named(ctx, "large")
    assert tiers.tier_named(ctx, "power") == BUILT_IN["power"]
    with pytest.raises(Invalid, match="no tier 'power'; use one of small"):
        accounts.create(ctx, operator, "acme", "power")

    tiers_file.write_text("[small\n")
    assert tiers.tier_named(ctx, "small").runs_per_month == 6
    with pytest.raises(Invalid, match="not valid TOML"):
        accounts.create(ctx, operator, "acme", "small")
