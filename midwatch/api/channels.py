"""Routes: channels."""

from fastapi import APIRouter

router = APIRouter()
