"""An OAuth server that rotates its refresh token and takes each only once."""

from urllib.parse import parse_qsl

CLIENT_SECRET = "real-client-secret"


class Authorizer:
    def __init__(self):
        self.round = 0

    def grant(self, token_url):
        return {
            "client_id": "nightly",
            "client_secret": CLIENT_SECRET,
            "refresh_token": f"1//real-refresh-{self.round}",
            "token": "real-stale-access",
            "token_uri": token_url,
        }

    def answer(self, target, authorization, body):
        """The status and the JSON."""
        if target != "/token":
            known = authorization == f"Bearer real-access-{self.round}"
            return (200, {"mail": 3, "seen": authorization}) if known else (401, {})
        form = dict(parse_qsl(body.decode()))
        given = form.get("refresh_token"), form.get("client_secret")
        if given != (f"1//real-refresh-{self.round}", CLIENT_SECRET):
            return 400, {"error": "invalid_grant", "error_description": f"{given} is wrong"}
        self.round += 1
        return 200, {
            "access_token": f"real-access-{self.round}",
            "refresh_token": f"1//real-refresh-{self.round}",
            "id_token": "real-identity",
            "token_type": "Bearer",
            "expires_in": 3599,
        }
