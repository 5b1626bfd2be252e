import time


def eventually(condition, timeout=60, interval=0.05):
    """Call `condition` until it gives something true, and return that.

    A failed `assert` in it counts as not yet, and is what the test shows if time runs out.
    """
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while True:
        late = time.monotonic() > deadline
        try:
            value = condition()
        except AssertionError:
            if late:
                raise
        else:
            if value:
                return value
            assert not late, f"still {value!r} after {timeout} s"
        time.sleep(interval)
