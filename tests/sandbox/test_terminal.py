"""A job with a terminal, as `try --shell` starts it."""

from itertools import count

from midwatch.sandbox.types import Job
from tests.sandbox.jobs import follow

WATCH = "s.signal(28, lambda *_: print(*os.get_terminal_size())); print(6 * 9)"


def test_a_shell_has_job_control_and_takes_each_input_once(sandbox):
    numbers, offset = count(1), 0

    def press(keys, until, size=(24, 80)):
        nonlocal offset
        number = next(numbers)
        for _repeat in range(2):
            sandbox.type_input(number, keys.encode(), *size)
        result = follow(sandbox, offset, until=until and until.encode())
        offset = result.offset
        return result

    sandbox.type_input(0, b"", 24, 80)
    sandbox.start(Job(["bash", "-i"], {"TERM": "xterm"}))
    assert b"job control" not in press("", "$ ").stdout
    press("n=$((n + 1))\r", "$ ")
    assert b"24 80" in press("stty size </dev/tty; echo n-$n >/dev/stderr\r", "n-1").stdout
    press(f"python3 -c 'import os, signal as s; {WATCH}; [s.pause() for _ in range(9)]'\r", "54\r")
    press("", "111 33", size=(33, 111))
    press("\x1a", "Stopped", size=(33, 111))
    press("fg\r", "python3 -c", size=(33, 111))
    press("", "112 34", size=(34, 112))
    press("\x03", "KeyboardInterrupt", size=(34, 112))
    press("seq 20000 | tail -n 15000; cat | wc -l\r", "20000\r\n")
    press("one\rtwo\r\x04", "2\r\n")
    assert press("exit 3\r", None).code == 3
