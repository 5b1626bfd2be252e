"""What the gateway signs with a private key, and what it keeps from the job."""

import json
from urllib.parse import urlencode

import jwt
import pytest

from midwatch.gateway.messages import Refusal
from midwatch.model.errors import Invalid
from midwatch.model.secrets import rsa_keys
from midwatch.model.secrets.parse import define
from tests.secrets.harness import reply
from tests.secrets.jwt_servers import (
    APP_ID,
    EMAIL,
    GITHUB_TOKEN,
    account_file,
    github,
    google,
    private_key,
    verified,
)

TOKEN_URL, SHEETS = "https://oauth2.googleapis.com/token", "https://sheets.googleapis.com/v4"
ACCESS_TOKENS = "https://api.github.com/app/installations/7/access_tokens"


def served_by(job, server):
    def answer(request):
        status, document = server(request.first, request.headers.get("authorization"), request.body)
        return reply(document, status)

    job.server = answer
    return job


def signed(job, lasts=600, **claims):
    value = next(iter(job.env.values()))
    key = json.loads(value)["private_key"] if value.startswith("{") else value
    expiry = int(job.harness.ctx.now().timestamp()) + lasts
    return jwt.encode({"exp": expiry, **claims}, rsa_keys.load(key, checked=True), "RS256")


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def test_key_files_are_recognised_and_damaged_ones_refused():
    account = define("KEY", {"value": account_file(TOKEN_URL)})
    app = define("GITHUB_APP_KEY", {"value": private_key().replace("\n", "\\n")})
    assert (account.kind, account.hosts[0]) == ("jwt", "*.googleapis.com")
    assert (app.kind, app.hosts[1]) == ("jwt", "api.github.com")
    for damaged in (account_file(TOKEN_URL)[:-9], f"# staging\n{account_file(TOKEN_URL)}"):
        with pytest.raises(Invalid, match="not valid JSON"):
            define("KEY", {"value": damaged})
    with pytest.raises(Invalid, match="not an RSA key"):
        define("KEY", {"value": private_key()[:900], "kind": "jwt"})


def test_the_gateway_limits_what_it_signs_and_for_where(harness):
    harness.set("KEY", account_file(TOKEN_URL), subject="ann@acme.test")
    job = served_by(harness.job("KEY"), google)
    for claims, url, message in [
        ({"iss": "other@acme.test"}, SHEETS, "issuer"),
        ({"sub": "ceo@acme.test"}, SHEETS, "--subject"),
        ({"aud": "https://other.test/"}, SHEETS, "audience"),
        ({"aud": "https://sheets.googleapis.com@other.test/"}, SHEETS, "audience"),
        ({"lasts": 7200}, SHEETS, "within an hour"),
        ({"exp": float("nan")}, SHEETS, "correct `"),
        ({"target_audience": "https://run.test"}, SHEETS, "claim other than"),
        ({}, "https://other.test/", "is bound to"),
        ({}, "http://sheets.googleapis.com/", "without TLS"),
        ({}, "https://iamcredentials.googleapis.com/v1/a:signJwt", "new credentials"),
    ]:
        with pytest.raises(Refusal, match=message):
            job(url, bearer(signed(job, **{"iss": EMAIL} | claims)), body="")
    assertion = urlencode({"assertion": signed(job, iss=EMAIL, sub="ann@acme.test")})
    with pytest.raises(Refusal, match="another address"):
        job("https://storage.googleapis.com/upload", body=assertion)
    assert job.sent == []

    assert job(TOKEN_URL, body=assertion).json.keys() == {"access_token", "expires_in"}


def test_only_the_dummy_keys_signature_in_authorization_is_replaced(harness):
    harness.set("KEY", account_file(TOKEN_URL))
    job = served_by(harness.job("KEY"), google)
    own = signed(job, iss=EMAIL)
    foreign = jwt.encode(
        jwt.decode(own, options={"verify_signature": False}), rsa_keys.generate(), "RS256"
    )

    assert job(SHEETS, bearer(foreign)).first == 401
    echoed = job(SHEETS, bearer(own) | {"X-Note": own}, body=own).json

    assert echoed["by"] == "jwt"
    assert not verified(echoed["seen"])
    assert job.sent[1].headers["x-note"] == job.sent[1].body.decode() == own


def test_a_token_outlives_the_gateway_and_not_the_key(harness):
    harness.set("GITHUB_APP_KEY", private_key(), issuer=APP_ID)
    job = served_by(harness.job("GITHUB_APP_KEY"), github)
    with pytest.raises(Refusal, match="issuer is not 4711"):
        job(ACCESS_TOKENS, bearer(signed(job, iss="1")), body="")
    token = job(ACCESS_TOKENS, bearer(signed(job, iss=APP_ID)), body="").json["token"]
    assert token.startswith("ghs_midwatch")
    assert GITHUB_TOKEN[4:] not in token

    later = served_by(harness.job("GITHUB_APP_KEY"), github)
    assert (
        later("https://api.github.com/repos/acme/app", bearer(token)).json["description"] == token
    )
    with pytest.raises(Refusal, match="is bound to"):
        later("https://other.test", bearer(token))
    later.server = lambda request: reply(f"<token>{GITHUB_TOKEN}2</token>".encode())
    with pytest.raises(Refusal, match="withheld"):
        later(ACCESS_TOKENS, bearer(signed(job, iss=APP_ID)), body="")

    harness.set("GITHUB_APP_KEY", rsa_keys.generate())
    assert harness.job("GITHUB_APP_KEY").env == job.env
    with pytest.raises(Refusal, match="get a new one"):
        later("https://api.github.com/repos/acme/app", bearer(token))
