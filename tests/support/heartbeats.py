from midwatch.records import hosts


def host_of(stack):
    """The stack's one host, as its last heartbeat described it."""
    with stack.ctx.db.read() as tx:
        [host] = hosts.seen_since(tx, stack.ctx.now() - stack.settings.host_grace)
    return host
