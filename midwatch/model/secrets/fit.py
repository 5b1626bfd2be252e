"""Whether a secret can work on the connections that a task allows."""

import re

from midwatch.model.network.hostnames import host_matches, split_port
from midwatch.model.network.policy import Policy
from midwatch.model.secrets.types import Kind, Place
from midwatch.model.secrets.values import MAIL_PORTS, POSTGRES_PORT, Secret

_LOGINS = {Kind.POSTGRES: "PostgreSQL", Kind.MAIL: "SMTP and IMAP"}
_RAW_URL = re.compile(r"(rediss?|mongodb|mysql|mariadb|amqps?|mqtts?|nats|s?ftps?|ssh)[+\w]*://")
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----")


def overlap(binding: str, allowed: str) -> bool:
    """Whether a secret's host pattern and a rule's have a name in common."""
    bound = split_port(binding)[0].strip("[]")
    return host_matches(allowed, bound) or host_matches(bound, allowed)


def misfit(secret: Secret, policy: Policy) -> str | None:
    """A warning, if the task's rules leave the secret no way to work."""
    name = secret.name
    routes = [
        (scheme, rule.host, port)
        for rule in policy.allow + policy.ask
        for scheme, port in rule.scheme_ports
        if any(overlap(h, rule.host) and split_port(h)[1] in (None, port) for h in secret.hosts)
    ]
    raw = [(host, port) for scheme, host, port in routes if scheme == "tcp"]
    if not secret.hosts:
        return f"{name} is bound to no host, so it is never sent; set it again with --host."
    if secret.kind in _LOGINS:
        if any(secret.logs_in_on(port) for _, port in raw):
            return None
        return (
            f"{name} works only in logins to {_LOGINS[secret.kind]}, and the task allows none at "
            f"{', '.join(secret.hosts)}; add a rule like tcp://HOST:PORT to `allow`."
        )
    # A rule for every host does not show that the task speaks HTTP to this one.
    if raw and not any(scheme != "tcp" and host != "*" for scheme, host, _ in routes):
        return on_raw_tcp(secret, *raw[0])
    return _unusable_value(secret) if secret.kind == Kind.PLAIN else None


def on_raw_tcp(secret: Secret, host: str, port: int) -> str:
    kind = Kind.MAIL if port in MAIL_PORTS else Kind.POSTGRES if port == POSTGRES_PORT else None
    remedy = "use an HTTPS API of that service"
    if kind:
        remedy = f"if it is the password there, set it again with --kind {kind} --host {host}"
    return (
        f"{secret.name} is not swapped on the raw connection tcp://{host}:{port}, so the server "
        f"gets its placeholder; {remedy}."
    )


def _unusable_value(secret: Secret) -> str | None:
    if url := _RAW_URL.match(secret.value):
        return (
            f"{secret.name} is a {url[1]} URL, and Midwatch cannot put a password into that "
            "protocol; use an HTTPS API of that service."
        )
    if _PRIVATE_KEY.search(secret.value) and Place.BODY not in secret.places:
        return (
            f"{secret.name} holds a private key, and a job cannot sign with its placeholder; if "
            "it signs JWTs, set it again with --kind jwt."
        )
    return None
