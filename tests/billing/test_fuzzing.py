"""Schemathesis, seeded and short. `FUZZ_EXAMPLES=300 FUZZ_SEED=2` tries more and other cases."""

import os

import hypothesis
import pytest
import schemathesis
import sqlalchemy as sa
from hypothesis import strategies

from midwatch.api.dependencies import TENANT
from midwatch.model.files import transfer
from midwatch.records.notifications import channels
from midwatch.service.tenants import suspension
from tests.billing.routes import routes_of
from tests.billing.sample_tenant import create_sample_tenant
from tests.support import web

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 4))
SEED = int(os.environ.get("FUZZ_SEED", 1))

schemathesis.serializer.alias(transfer.MEDIA_TYPE, "application/octet-stream")


@pytest.fixture
def database():
    """PostgreSQL is stricter: SQLite takes a NUL, and any number in any column."""
    return "postgresql"


@pytest.fixture
def names(temporal, ctx, clock, monkeypatch):
    monkeypatch.setattr(suspension, "_STOP_TIMEOUT_SECONDS", 0)  # No worker ends the tenant's run.
    return create_sample_tenant(ctx, "fuzzed")[1]


def destructive_last(operation):
    """A sort key that puts destructive operations last, so that the others have data to work on."""
    method = operation.method.upper()
    return operation.path == TENANT, method == "DELETE", method != "GET"


def faults_of(operation, names, send):
    faults = {}
    modes = schemathesis.GenerationMode
    cases = strategies.one_of(operation.as_strategy(generation_mode=mode) for mode in modes)

    @hypothesis.seed(SEED)
    @hypothesis.settings(
        max_examples=EXAMPLES,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(cases, strategies.sampled_from([None, *names]))
    def fuzz(case, randomized):
        # With more than one made-up name in the path, a request would end at the first look-up.
        real = set(case.path_parameters or ()) & set(names) - {randomized}
        case.path_parameters.update({name: names[name] for name in real})
        if "wait" in case.query:
            case.query["wait"] = 0
        reply = send(case)
        if reply.status_code >= 500:
            faults[reply.text] = case.as_curl_command()[:600]

    fuzz()
    return list(faults.values())


@pytest.mark.timeout(300 + 10 * EXAMPLES)
def test_no_request_makes_the_server_fail(ctx, names, url, operator_key):
    schema = schemathesis.openapi.from_url(f"{url}/openapi.json")
    schema.config.generation.update(with_security_parameters=False)
    operations = sorted((each.ok() for each in schema.get_all_operations()), key=destructive_last)

    def send(case):
        reply = case.call(headers={"Authorization": f"Bearer {operator_key}"}, timeout=120)
        assert reply.status_code != 401
        # A made-up channel must be gone before a later request could have a message sent to it.
        with ctx.db.write("channels") as tx:
            tx.execute(sa.delete(channels))
        return reply

    faults = [fault for operation in operations for fault in faults_of(operation, names, send)]
    assert not faults, "\n".join(faults)


def test_no_edge_case_value_makes_the_server_fail(names, url, operator_key):
    """Random cases rarely combine one of these with valid values for everything else."""
    headers = {"Authorization": f"Bearer {operator_key}"}
    with web.client(base_url=url, headers=headers) as http:
        faults = []
        for route in sorted(routes_of(http.get("/openapi.json").json()), key=destructive_last):
            for request in route.edge_case_requests(names):
                # A server that has failed hangs up, which the next request must not run into.
                request["headers"]["Connection"] = "close"
                if http.request(**request).status_code >= 500:
                    sent = f"{route.method} {request['url']} {request.get('content', '')}"
                    faults.append(sent.replace("9" * 5000, "9...9"))
    assert not faults, "\n".join(faults)
