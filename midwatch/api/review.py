"""Routes: review."""

from fastapi import APIRouter

router = APIRouter()
