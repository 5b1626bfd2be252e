"""Refusals for requests that may not use a secret, and for logins that fail."""

import ssl

from midwatch.gateway.messages import Destination, Refusal, Request
from midwatch.model.network.egress_log import NO_SETTINGS, USE_HTTP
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


def login_failed(message: str) -> Refusal:
    return Refusal(502, "login_failed", message)


def login_interrupted(error: Exception) -> Refusal:
    cause = "timed out" if isinstance(error, TimeoutError) else "was cut off"
    return login_failed(f"The login {cause}; try again.")


def login_unverified(host: str, error: ssl.SSLCertVerificationError) -> Refusal:
    return login_failed(
        f"The certificate of {host} cannot be verified ({error.verify_message}); the "
        "operator can add its CA to MIDWATCH_EGRESS_CA_FILE."
    )


def shared_key_misuse(what: str) -> Refusal:
    return Refusal(
        403,
        "shared_route",
        f"A shared key is for inference alone, and this request {what}; set a key of your own "
        "with `midwatch secret set`.",
    )


def not_for_shared_key(request: Request) -> Refusal:
    """Claude Code asks for its account's settings at each start, and needs none."""
    if request.method == "GET" and request.path.startswith("/api/claude_code/"):
        return Refusal(404, NO_SETTINGS, "A shared key has no settings.")
    return shared_key_misuse("is for another of the provider's routes")


def use_http(why: str) -> Refusal:
    """Codex answers this status by sending its calls over HTTP. After a 403 it first retries."""
    return Refusal(426, USE_HTTP, f"{why}; send each call as a POST request instead.")
