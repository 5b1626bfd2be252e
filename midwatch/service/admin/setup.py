"""What an installation needs before it serves. Every step is safe to repeat."""

from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest as AddAttributes
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from midwatch.model.runs.temporal_names import TASK_ATTRIBUTE, TENANT_ATTRIBUTE
from midwatch.records.migrations import migrate
from midwatch.service.billing import tiers
from midwatch.service.context import Context


def prepare(ctx: Context) -> None:
    """The database's schema, the bucket, and proof that the master key opens it."""
    tiers.load(ctx.settings)
    migrate(ctx.db)
    ctx.bucket.ensure()
    ctx.keyring.installation()


def prepare_temporal(ctx: Context) -> None:
    ctx.temporal.call(_add_search_attributes)


async def _add_search_attributes(client: Client) -> None:
    keyword = IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD
    for name in (TENANT_ATTRIBUTE, TASK_ATTRIBUTE):
        request = AddAttributes(namespace=client.namespace, search_attributes={name: keyword})
        try:
            await client.operator_service.add_search_attributes(request)
        except RPCError as error:
            # Temporal Cloud keeps this call to itself; there the operator adds the attributes.
            if error.status not in (RPCStatusCode.ALREADY_EXISTS, RPCStatusCode.PERMISSION_DENIED):
                raise
