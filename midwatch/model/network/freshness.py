"""How soon a change to a live run takes effect at the gateway."""

# The gateway serves no request from run state or secrets that it began to read longer ago than
# this, and rechecks open connections as often. So to revoke something, write the row and wait this
# long. No message has to reach the host, which may be unreachable.
FRESHNESS = 0.3  # Seconds.
