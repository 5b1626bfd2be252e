"""Regions, credentials and conditional writes, as other S3 services than the embedded have them."""

from contextlib import ExitStack, closing
from datetime import timedelta

import pytest
from minio.credentials import AssumeRoleProvider
from urllib3.util import connection

from midwatch.model.errors import Invalid, Unavailable
from midwatch.settings import Settings
from midwatch.storage.bucket import Bucket
from midwatch.storage.s3_credentials import provider_for
from tests.workspaces.aws import S3, Roles, listening

KEYS = {"s3_access_key": "key", "s3_secret_key": "secret"}


@pytest.fixture(autouse=True)
def ports(monkeypatch):
    """Every connection stays on loopback. One to a host name goes to the port `ports["s3"]`."""
    ports, connect = {}, connection.create_connection

    def on_loopback(address, *args, **options):
        host, port = address
        assert host == "127.0.0.1" or host.endswith((".amazonaws.com", ".test")), host
        return connect(
            ("127.0.0.1", port if host == "127.0.0.1" else ports["s3"]), *args, **options
        )

    monkeypatch.setattr(connection, "create_connection", on_loopback)
    return ports


@pytest.fixture
def exits():
    with ExitStack() as exits:
        yield exits


@pytest.fixture
def bucket_at(ports, exits):
    def open_bucket(s3, url="http://s3.test", **settings):
        ports["s3"] = exits.enter_context(listening(s3))
        return exits.enter_context(closing(Bucket(Settings(s3_url=url, **KEYS | settings))))

    return open_bucket


@pytest.fixture
def roles(minio, exits):
    """These hand out real temporary credentials of MinIO's, which need their session token."""
    keys = {"access_key": minio.s3_access_key, "secret_key": minio.s3_secret_key}
    roles = Roles(AssumeRoleProvider(sts_endpoint=minio.s3_url, **keys).retrieve())
    roles.url = f"http://127.0.0.1:{exits.enter_context(listening(roles))}"
    return roles


@pytest.fixture
def keyless(minio, exits):
    """Opens a bucket in MinIO, with no keys in the settings unless they are given."""
    return lambda **more: exits.enter_context(
        closing(Bucket(Settings(s3_url=minio.s3_url, **more)))
    )


def round_trip(bucket):
    bucket.ensure()
    bucket.put("greeting", b"hello")
    return bucket.get("greeting") == b"hello"


@pytest.mark.parametrize(
    ("url", "region", "tells_location", "host"),
    [
        ("s3.eu-west-1.amazonaws.com", "eu-west-1", False, "midwatch.s3.eu-west-1.amazonaws.com"),
        ("s3.amazonaws.com", "eu-west-1", True, "midwatch.s3.eu-west-1.amazonaws.com"),
        ("s3.amazonaws.com", "us-east-1", False, "midwatch.s3.us-east-1.amazonaws.com"),
        # An earlier release made the bucket in us-east-1, whatever the URL said.
        ("s3.eu-west-1.amazonaws.com", "us-east-1", False, "midwatch.s3.us-east-1.amazonaws.com"),
        ("s3.test", "fr-par", True, "s3.test"),
    ],
)
def test_the_region_comes_from_the_url_or_the_bucket(bucket_at, url, region, tells_location, host):
    s3 = S3(region, tells_location=tells_location)
    assert round_trip(bucket_at(s3, f"http://{url}"))
    assert s3.hosts[-1] == host


def test_a_region_that_is_set_wins(bucket_at):
    url = "http://s3.eu-west-1.amazonaws.com"
    s3 = S3("us-west-2")
    assert round_trip(bucket_at(s3, url, s3_region="us-west-2"))
    assert set(s3.hosts) == {"midwatch.s3.us-west-2.amazonaws.com"}
    with pytest.raises(Unavailable, match="set MIDWATCH_S3_REGION to the bucket's region"):
        bucket_at(S3("eu-west-1"), url, s3_region="us-east-1").get("greeting")
    with pytest.raises(Invalid, match="invalid region eu west"):
        bucket_at(s3, url, s3_region="eu west")


@pytest.mark.parametrize("conditions", ["honoured", "ignored", "refused"])
def test_a_key_is_written_once_with_or_without_conditional_writes(bucket_at, conditions):
    bucket = bucket_at(s3 := S3("us-east-1", conditions=conditions))
    bucket.put_new("key", b"first")
    bucket.put_new("key", b"second")
    assert s3.objects == {"key": b"first"}


def test_of_two_writers_at_once_the_first_wins(bucket_at):
    s3 = S3("us-east-1")

    def with_a_quicker_writer(method, *request):
        if method == "PUT":
            s3.objects["key"] = b"first"
        return s3(method, *request)

    bucket_at(with_a_quicker_writer).put_new("key", b"second")
    assert s3.objects == {"key": b"first"}


def test_a_session_token_is_taken_from_the_settings_or_the_environment(roles, keyless, monkeypatch):
    given = roles.credentials
    keys = {"s3_access_key": given.access_key, "s3_secret_key": given.secret_key}
    assert round_trip(keyless(**keys, s3_session_token=given.session_token))
    with pytest.raises(Unavailable):
        round_trip(keyless(**keys))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", given.access_key)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", given.secret_key)
    monkeypatch.setenv("AWS_SESSION_TOKEN", given.session_token)
    assert round_trip(keyless())


@pytest.mark.parametrize("kind", ["instance", "container", "web identity"])
def test_a_role_gives_credentials_and_renews_them(roles, keyless, monkeypatch, tmp_path, kind):
    (tmp_path / "token").write_text(roles.TOKEN)
    variables = {
        "instance": {"EC2_METADATA_SERVICE_ENDPOINT": f"{roles.url}/"},
        "container": {
            "CONTAINER_CREDENTIALS_FULL_URI": f"{roles.url}/credentials",
            "CONTAINER_AUTHORIZATION_TOKEN": roles.TOKEN,
        },
        "web identity": {
            "WEB_IDENTITY_TOKEN_FILE": str(tmp_path / "token"),
            "ENDPOINT_URL_STS": roles.url,
        },
    }
    for name, value in variables[kind].items():
        monkeypatch.setenv(f"AWS_{name}", value)
    roles.lifetime = timedelta(0)
    assert round_trip(bucket := keyless())
    roles.lifetime, roles.issued = timedelta(hours=1), 0
    assert (round_trip(bucket), roles.issued) == (True, 1)

    roles.TOKEN = "another"
    if kind != "instance":
        with pytest.raises(Unavailable, match=r"IAM role gave no credentials .* \(ValueError\); "):
            round_trip(keyless())


def test_no_role_is_asked_unless_it_is_named_and_never_for_the_embedded_store(
    roles, keyless, settings, monkeypatch
):
    with pytest.raises(Unavailable, match="set MIDWATCH_S3_ACCESS_KEY"):
        round_trip(keyless())
    assert provider_for(Settings(s3_url="http://s3.test", s3_instance_role=True))
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", roles.url)
    assert provider_for(Settings()) is None
    with closing(Bucket(settings)) as with_keys:
        assert (round_trip(with_keys), roles.issued) == (True, 0)
