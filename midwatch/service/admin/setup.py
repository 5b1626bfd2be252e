"""What an installation needs before it serves. Every step is safe to repeat."""

from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from midwatch.model.runs.temporal_names import ATTRIBUTES, PIPELINE_ATTRIBUTE
from midwatch.records.migrations import migrate
from midwatch.service.billing import tiers
from midwatch.service.context import Context


def prepare(ctx: Context) -> None:
    """Migrate the database, create the bucket, and check that the master key decrypts it."""
    tiers.load(ctx.settings)
    migrate(ctx.db)
    ctx.bucket.ensure()
    ctx.keyring.installation()


def prepare_temporal(ctx: Context) -> None:
    ctx.temporal.can_tag_pipelines = ctx.temporal.call(_add_search_attributes)


async def _add_search_attributes(client: Client) -> bool:
    """Returns whether Temporal has the optional one for pipelines."""
    keyword, permitted = IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD, True
    for name in ATTRIBUTES:
        request = AddSearchAttributesRequest(
            namespace=client.namespace, search_attributes={name: keyword}
        )
        try:
            await client.operator_service.add_search_attributes(request)
        except RPCError as error:
            # Temporal Cloud does not permit this call; there the operator adds the attributes.
            permitted = error.status != RPCStatusCode.PERMISSION_DENIED
            if permitted and error.status != RPCStatusCode.ALREADY_EXISTS:
                raise
    return permitted or await _can_search_by(client, PIPELINE_ATTRIBUTE)


async def _can_search_by(client: Client, attribute: str) -> bool:
    try:
        await client.count_workflows(f"{attribute} = 'any'")
    except RPCError as error:
        if error.status != RPCStatusCode.INVALID_ARGUMENT:
            raise
        return False
    return True
