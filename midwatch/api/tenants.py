"""Routes: tenants."""

from fastapi import APIRouter

router = APIRouter()
