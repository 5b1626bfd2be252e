"""Routes: the sandbox images that tasks can use."""

from fastapi import APIRouter

from midwatch.api.dependencies import TENANT, After, CallerDep, ContextDep, Limit
from midwatch.model.images import HostImage
from midwatch.model.page import PAGE_SIZE, Page
from midwatch.service.tasks import images

router = APIRouter(tags=["tasks"])


@router.get(TENANT + "/images")
def list_images(
    ctx: ContextDep, caller: CallerDep, tenant: str, after: After = None, limit: Limit = PAGE_SIZE
) -> Page[HostImage]:
    return images.listing(ctx, caller, tenant, after, limit)
