"""Fails any test in which a write transaction calls S3 or Temporal, as all writers would wait."""

import threading
import traceback
from contextlib import contextmanager


@contextmanager
def no_network_in_writes(ctx):
    writing, found = set(), []
    lock = ctx.db._lock

    class WatchedLock:
        def __enter__(self):
            lock.__enter__()
            writing.add(threading.get_ident())

        def __exit__(self, *error):
            writing.discard(threading.get_ident())
            lock.__exit__(*error)

    def watched(call):
        def checked(*args, **keywords):
            if threading.get_ident() in writing:
                found.append("".join(traceback.format_stack(limit=12)))
            return call(*args, **keywords)

        return checked

    ctx.db._lock = WatchedLock()
    ctx.bucket._http.urlopen = watched(ctx.bucket._http.urlopen)
    ctx.temporal.call = watched(ctx.temporal.call)
    yield
    assert not found, f"A network call was made in a write transaction:\n{found[0]}"
