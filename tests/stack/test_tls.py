"""Temporal and S3 over TLS: the real servers, each behind a TLS-terminating proxy."""

import ssl
from contextlib import closing

import pytest
from temporalio.api.workflowservice.v1 import GetSystemInfoRequest

from midwatch.model.errors import Unavailable
from midwatch.service.temporal_client import Temporal
from midwatch.settings import Settings
from midwatch.stack.ports import port_of
from midwatch.storage.bucket import Bucket
from tests.support.authority import Authority
from tests.support.upstreams import Host


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)


@pytest.fixture
def proxy(authority):
    with closing(Host("localhost", authority)) as host:
        host.address = f"localhost:{host.sockets[443].getsockname()[1]}"
        yield host


def changed(settings, **values):
    return Settings(**settings.model_dump() | values)


def test_s3_is_reached_in_its_region_if_its_certificate_is_trusted(ctx, proxy, authority):
    ctx.bucket.put("greeting", b"hello")
    captured = []
    proxy.forward(port_of(ctx.settings.s3_url), on_data=captured.append)
    secure = changed(ctx.settings, s3_url=f"https://{proxy.address}", s3_region="eu-north-1")

    with closing(Bucket(secure)) as bucket, pytest.raises(Unavailable):
        bucket.get("greeting")
    assert captured == []
    with closing(Bucket(changed(secure, s3_ca_file=authority.file))) as bucket:
        assert bucket.get("greeting") == b"hello"
    assert b"%2Feu-north-1%2Fs3%2Faws4_request" in captured[0]


def test_temporal_is_reached_with_a_client_certificate_and_a_key_never_goes_in_the_clear(
    temporal, ctx, proxy, authority
):
    def version(**values):
        with closing(Temporal(changed(ctx.settings, **values), ctx.keyring)) as client:
            ask = GetSystemInfoRequest()
            return client.call(lambda c: c.workflow_service.get_system_info(ask), 10).server_version

    proxy.tls.set_alpn_protocols(["h2"])
    proxy.tls.load_verify_locations(authority.file)
    proxy.tls.verify_mode = ssl.CERT_REQUIRED
    proxy.forward(port_of(temporal.temporal_address))
    own = authority.issue("worker.test")
    trusting = {"temporal_address": proxy.address, "temporal_ca_file": authority.file}
    credentials = {"temporal_cert_file": own, "temporal_key_file": own, "temporal_api_key": "key"}

    assert version(**trusting, **credentials) == version()
    for lacking in (
        trusting,
        {"temporal_address": proxy.address, **credentials},
        {"temporal_api_key": "key"},
    ):
        with pytest.raises(Unavailable):
            version(**lacking)
