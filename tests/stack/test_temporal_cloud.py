"""A gRPC server that answers as Temporal Cloud does to an API key that is scoped to a namespace."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import grpc
import pytest
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest

from midwatch.model.errors import Unavailable
from midwatch.service.temporal_client import Temporal
from midwatch.settings import Settings
from tests.support.authority import Authority

NAMESPACE = "nightly.a1b2c"


class Cloud(grpc.GenericRpcHandler):
    key, limited = "good", False

    def service(self, call):
        def answer(request, context):
            method = call.method.rpartition("/")[2]
            if dict(call.invocation_metadata).get("authorization") != f"Bearer {self.key}":
                context.abort(grpc.StatusCode.UNAUTHENTICATED, "Jwt is expired")
            if method == "GetSystemInfo":
                return b""
            describes = method == "DescribeNamespace"
            if not describes or DescribeNamespaceRequest.FromString(request).namespace != NAMESPACE:
                context.abort(grpc.StatusCode.PERMISSION_DENIED, "Request unauthorized.")
            if self.limited:
                context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "namespace rate limit exceeded")
            return b""

        return grpc.unary_unary_rpc_method_handler(answer)


@pytest.fixture
def cloud(tmp_path):
    authority, cloud = Authority(tmp_path), Cloud()
    pem = authority.issue("localhost").read_bytes()
    server = grpc.server(ThreadPoolExecutor(2), [cloud])
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(pem, pem)]))

    def client(key="good", namespace=NAMESPACE):
        settings = Settings(
            temporal_address=f"localhost:{port}",
            temporal_namespace=namespace,
            temporal_api_key=key,
            temporal_ca_file=authority.file,
        )
        return closing(Temporal(settings, keyring=SimpleNamespace()))

    cloud.client = client
    server.start()
    yield cloud
    server.stop(None).wait()


def test_the_check_passes_with_a_key_that_may_not_call_the_health_service(cloud):
    with cloud.client() as temporal:
        temporal.check(20)
        with pytest.raises(Unavailable, match="denies access"):
            temporal.call(lambda client: client.service_client.check_health())


def test_each_refusal_names_its_cause_and_remedy(cloud):
    with cloud.client(key="wrong") as temporal, pytest.raises(Unavailable, match="_API_KEY"):
        temporal.check(20)
    with (
        cloud.client(namespace="typo") as temporal,
        pytest.raises(Unavailable, match=r"denies.*typo"),
    ):
        temporal.check(20)
    with cloud.client() as temporal:
        cloud.limited = True
        with pytest.raises(Unavailable, match="limiting the rate"):
            temporal.check(20)
        cloud.key = "rotated"
        with pytest.raises(Unavailable, match="may have expired"):
            temporal.check(20)
