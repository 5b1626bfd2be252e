"""Refusals for requests that may not use a secret."""

from midwatch.gateway.messages import Destination, Refusal
from midwatch.model.network.egress_log import USE_HTTP
from midwatch.model.secrets.placeholders import Grant


def check_usable(grant: Grant, destination: Destination, *, bound: bool, withdrawn: bool) -> None:
    name, hosts = grant.secret.name, ", ".join(grant.secret.hosts) or "no host"
    if withdrawn:
        raise Refusal(
            403,
            "secret_revoked",
            f"{name} was removed, or revoked for this run; set it and start a new run.",
        )
    if not bound:
        raise Refusal(
            403,
            "secret_host",
            f"{name} is bound to {hosts}, not to {destination.authority}; if it belongs there, "
            f"set it again with `midwatch secret set {name} --host {destination.host}`.",
        )


def unencrypted(grant: Grant, destination: Destination) -> Refusal:
    return Refusal(
        403,
        "secret_unencrypted",
        f"{grant.secret.name} is never sent without TLS; use https://{destination.host}.",
    )


def secret_changed() -> Refusal:
    return Refusal(
        503, "secret_revoked", "A secret changed while this request was being sent; send it again."
    )


def shared_key_misuse(what: str) -> Refusal:
    return Refusal(
        403,
        "shared_route",
        f"A shared key is for inference alone, and this request {what}; set a key of your own "
        "with `midwatch secret set`.",
    )


def use_http(why: str) -> Refusal:
    """Codex answers this status by sending its calls over HTTP. After a 403 it first retries."""
    return Refusal(426, USE_HTTP, f"{why}; send each call as a POST request instead.")
