from midwatch.stack.watchdog import Silence


def probes_until_killed(cpu_seconds_per_probe):
    silence = Silence(timeout=120)
    return next(
        n + 1
        for n in range(100)
        if silence.is_hang(n * cpu_seconds_per_probe, (n + 1) * cpu_seconds_per_probe)
    )


def test_a_silent_part_gets_five_times_as_long_while_it_uses_the_processor():
    assert probes_until_killed(0) == probes_until_killed(0.1) == 4
    assert probes_until_killed(1) == probes_until_killed(30) == 20
