import pytest

from midwatch.api.limits import MAX_BODY
from midwatch.model.rate_limit import RateLimiter
from tests.support import web


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def test_a_rate_allows_a_burst_of_two_seconds_and_then_a_steady_pace():
    rates = RateLimiter(10)
    assert sum(rates.allows("a", 100.0) for _ in range(50)) == 20
    assert rates.allows("b", 100.0)
    assert sum(rates.allows("a", 100.0 + n / 100) for n in range(1, 101)) == 10
    assert sum(rates.allows("a", 9000.0) for _ in range(50)) == 20


def test_a_body_over_the_limit_is_refused_whether_or_not_its_length_is_announced(url, operator_key):
    def post(content, key=operator_key):
        headers = bearer(key) | {"Content-Type": "application/json"}
        return web.post(f"{url}/v1/tenants", content=content, headers=headers)

    full = b'{"name": "acme", "tier": "small"}'.ljust(MAX_BODY)
    for content in (full + b" ", iter([full, b" "])):
        reply = post(content)
        assert reply.status_code == 413
        assert "limit of 1MiB" in reply.json()["error"]["message"]
    assert post(full + b" ", key="mw_unknown").status_code == 401
    assert post(full).status_code == 201


class TestWithALowRate:
    @pytest.fixture
    def overrides(self, overrides):
        return overrides | {"rate_limit": 2}

    def test_a_tenants_keys_share_one_rate_and_slow_no_other(self, acme, url, client):
        one, other = (client.for_tenant("acme").keys.create("owner")["key"] for _ in range(2))
        default = client.keys.create("owner")["key"]
        with web.client(base_url=url) as http:

            def get(key):
                return http.get("/v1/tenants/-/usage", headers=bearer(key))

            refused = next(reply for _ in range(50) if (reply := get(one)).status_code == 429)
            # A key with a burst of its own would get four through.
            assert 429 in [get(other).status_code for _ in range(4)]
            assert get(default).status_code == 200
        assert refused.headers["Retry-After"] == "1"
        assert refused.json()["error"]["code"] == "rate_limited"
        # The client waits and asks again by itself.
        assert [len(client.tenants.list()) for _ in range(6)] == [2] * 6
