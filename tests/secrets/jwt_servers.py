"""Google's and GitHub's checks of a signed JWT, with made-up keys."""

import json
from functools import cache
from urllib.parse import parse_qsl

import jwt
from cryptography.hazmat.primitives import serialization

from midwatch.model.secrets import rsa_keys

EMAIL, KEY_ID, APP_ID = "night@acme.iam.gserviceaccount.com", "real-key-id", "4711"
GOOGLE_TOKEN, GITHUB_TOKEN = "ya29.real-google-token", "ghs_" + "realgithub7" * 4


@cache
def private_key():
    """In PKCS #1, as GitHub issues it."""
    form = serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    key = rsa_keys.load(rsa_keys.generate())
    return key.private_bytes(serialization.Encoding.PEM, *form).decode()


def account_file(token_url):
    account = {"type": "service_account", "project_id": "acme", "client_email": EMAIL}
    account |= {"private_key_id": KEY_ID, "private_key": private_key(), "token_uri": token_url}
    return json.dumps(account, indent=2)


def verified(token):
    key = rsa_keys.load(private_key(), checked=True).public_key()
    try:
        return jwt.decode(token, key, ["RS256"], options={"verify_aud": False})
    except jwt.PyJWTError:
        return {}


def google(target, authorization, body):
    """The status and the JSON. Each reply echoes the credential that it got."""
    exchange = target == "/token"
    token = dict(parse_qsl(body.decode())).get("assertion") if exchange else authorization[7:]
    signed = (
        verified(token).get("iss") == EMAIL and jwt.get_unverified_header(token)["kid"] == KEY_ID
    )
    if exchange and signed:
        return 200, {"access_token": GOOGLE_TOKEN, "id_token": "real-id", "expires_in": 3599}
    if not exchange and (signed or token == GOOGLE_TOKEN):
        return 200, {"by": "jwt" if signed else "token", "seen": token}
    return 401, {"error": "invalid_grant", "seen": token}


def github(target, authorization, body):
    token = authorization.split()[-1]
    if target.startswith("/repos/") and token == GITHUB_TOKEN:
        return 200, {"full_name": "acme/app", "description": token}
    if str(verified(token).get("iss")) != APP_ID:
        return 401, {"message": "Bad credentials"}
    if target.endswith("/access_tokens"):
        issued = {"token": GITHUB_TOKEN, "expires_at": "2100-01-01T00:00:00Z"}
        return 201, issued | {"permissions": {"issues": "read"}}
    return 200, {"id": 7, "app_slug": token}
