"""How soon a change to a live run takes effect at the gateway."""

# The gateway serves no request under a reading of the run, or of a secret, that was begun longer
# ago than this, and it rechecks open connections as often. So whoever withdraws something writes
# the row and waits this out: no message has to reach the host, which may be cut off.
FRESHNESS = 0.3  # Seconds.
