import hashlib
import hmac
from base64 import b64encode
from datetime import UTC, datetime
from urllib.parse import parse_qs, urlsplit

import pytest
from botocore import auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from midwatch.gateway.messages import Refusal
from midwatch.service.secrets import secret_store
from tests.secrets.harness import reply

KEY_ID, SECRET = "AKIAQ3EGRT5ZK7MW2XYB", "wJalrXUtnFEMI/K7MDENG/bPxRfiCY0123456789"
HOOK, BODY = "https://hook.test/in", '{"report": "é"}'


@pytest.fixture
def overrides():
    return {"egress_hosts": {"inside.test:80": "127.0.0.1:1"}}


@pytest.fixture(autouse=True)
def _fixed_time(monkeypatch):
    monkeypatch.setattr(auth, "get_current_datetime", lambda: datetime(2027, 1, 2, tzinfo=UTC))


def signed(signer, service, key, method, url, body=None):
    request = AWSRequest(method, url, data=body and body.encode(), headers={"X-Extra": "a  b"})
    signer(Credentials(*key), service, "eu-west-1").add_auth(request)
    return request


def fake_key(job):
    return job.env["AWS_ACCESS_KEY_ID"], job.env["AWS_SECRET_ACCESS_KEY"]


@pytest.mark.parametrize("token", [(), ("session/token==",)])
def test_an_aws_request_arrives_as_if_signed_with_the_real_key(harness, token):
    real = (KEY_ID, SECRET, *token)
    harness.set("AWS", ":".join(real), kind="aws", hosts=["aws.test", "inside.test"])
    job = harness.job("AWS")
    for signer, service, method, url, body in [
        (auth.S3SigV4Auth, "s3", "PUT", "https://aws.test/b/a%20b//%C3%A9?uploads&b=%2B", BODY),
        (auth.S3SigV4Auth, "s3", "GET", "http://inside.test/b", None),
        (auth.SigV4Auth, "sqs", "POST", "https://aws.test/a%20b", BODY),
        (auth.SigV4Auth, "sts", "POST", "https://aws.test/", "Action=GetCallerIdentity"),
    ]:
        request = signed(signer, service, fake_key(job), method, url, body)
        job(url, dict(request.headers), body, method)
        wanted = signed(signer, service, real, method, url, body).headers["Authorization"]
        assert job.sent[-1].headers["authorization"] == wanted

    link = (auth.S3SigV4QueryAuth, "s3")
    request = signed(*link, fake_key(job), "GET", "https://aws.test/b/k")
    job(request.url, dict(request.headers))
    wanted = signed(*link, real, "GET", "https://aws.test/b/k").url
    assert parse_qs(urlsplit(job.sent[-1].first).query) == parse_qs(urlsplit(wanted).query)


def test_what_cannot_safely_be_signed_for_aws_is_refused(harness):
    harness.set("AWS", f"{KEY_ID}:{SECRET}", kind="aws", hosts=["aws.test"])
    job = harness.job("AWS")
    chunks = {"X-Amz-Content-SHA256": "STREAMING-AWS4-HMAC-SHA256-PAYLOAD"}
    for service, url, more, why in [
        ("sts", "https://aws.test/", {}, "real credentials"),
        ("s3", "https://aws.test/", chunks, "each chunk"),
        ("s3", "https://aws.test/", {"Authorization": f"AWS {fake_key(job)[0]}:abc"}, "Version 4"),
        ("s3", "http://aws.test/", {}, "without TLS"),
        ("s3", "https://other.test/", {}, "is bound to aws.test"),
    ]:
        request = signed(auth.SigV4Auth, service, fake_key(job), "POST", url, "Action=AssumeRole")
        with pytest.raises(Refusal, match=why):
            job(url, dict(request.headers) | more, "Action=AssumeRole")
    assert job.sent == []


def test_a_body_that_is_held_back_is_not_signed_with_a_removed_key(harness, ctx, operator):
    harness.set("AWS", f"{KEY_ID}:{SECRET}", kind="aws", hosts=["aws.test"])
    job = harness.job("AWS")
    request = signed(auth.SigV4Auth, "sqs", fake_key(job), "POST", "https://aws.test/", BODY)

    async def slowly():
        secret_store.remove(ctx, operator, "acme", "AWS")
        yield BODY.encode()

    with pytest.raises(Refusal, match="changed while"):
        job(request.url, dict(request.headers), slowly())
    assert job.sent == []


def test_an_aws_error_does_not_show_the_key(harness):
    harness.set("AWS", f"{KEY_ID}:{SECRET}", kind="aws", hosts=["aws.test"])
    job = harness.job("AWS")
    job.server = lambda request: reply(f"<Id>{KEY_ID}</Id>".encode(), 403)
    request = signed(auth.S3SigV4Auth, "s3", fake_key(job), "GET", "https://aws.test/")
    assert job(request.url, dict(request.headers)).body.decode() == f"<Id>{fake_key(job)[0]}</Id>"


def mac(key, algorithm=hashlib.sha512):
    return hmac.digest(key.encode(), BODY.encode(), algorithm)


def test_a_body_is_signed_however_the_job_asks_for_it(harness):
    options = {"header": "X-Sig", "hash": "sha512", "prefix": "v1="}
    harness.set("SIGNING", "real-signing-key", kind="hmac", hosts=["hook.test"], **options)
    job = harness.job("SIGNING")
    fake, real = mac(job.env["SIGNING"]), mac("real-signing-key")

    for sent, wanted in [
        ({"x-sig": f"sha512={fake.hex()}"}, f"sha512={real.hex()}"),
        ({"X-Sig": b64encode(fake).decode()}, b64encode(real).decode()),
        ({"X-Sig": job.env["SIGNING"]}, f"v1={real.hex()}"),
        ({}, f"v1={real.hex()}"),
    ]:
        job(HOOK, sent, BODY)
        assert job.sent[-1].headers["x-sig"] == wanted
    job(HOOK, {"X-Key": job.env["SIGNING"]}, BODY)
    assert job.sent[-1].headers["x-key"] == job.env["SIGNING"]

    job("https://other.test/", body=BODY)
    job("http://hook.test/", body=BODY)
    job(HOOK, body=BODY, revoked={"SIGNING"})
    assert not any("x-sig" in request.headers for request in job.sent[-3:])
    with pytest.raises(Refusal, match="revoked"):
        job(HOOK, {"X-Sig": fake.hex()}, BODY, revoked={"SIGNING"})


def test_of_two_signing_keys_the_one_that_the_job_used_signs(harness):
    for name in ("FIRST", "SECOND"):
        harness.set(name, f"real-{name}", kind="hmac", hosts=["hook.test"])
    job = harness.job("FIRST", "SECOND")
    job(HOOK, {"X-Signature": mac(job.env["SECOND"], "sha256").hex()}, BODY)
    assert job.sent[0].headers["x-signature"] == mac("real-SECOND", "sha256").hex()
    assert job.used == {"SECOND"}


def test_only_an_object_store_is_spared_scrubbing(harness):
    hosts = ["*.amazonaws.com", "inside.test"]
    harness.set("AWS", f"{KEY_ID}:{SECRET}", kind="aws", hosts=hosts)
    job = harness.job("AWS")
    job.server = lambda request: reply(KEY_ID.encode(), etag='"1"')
    for url, spared in [
        ("https://b.s3.eu-west-1.amazonaws.com/k", True),
        ("https://s3.amazonaws.com/b/k", True),
        ("http://inside.test/b/k", True),
        ("https://a1.execute-api.eu-west-1.amazonaws.com/k", False),
        ("https://s3-mine-1.eu-west-1.elb.amazonaws.com/k", False),
    ]:
        request = signed(auth.S3SigV4Auth, "s3", fake_key(job), "GET", url)
        assert (job(url, dict(request.headers)).body == KEY_ID.encode()) == spared, url
