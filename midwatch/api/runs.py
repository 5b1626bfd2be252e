"""Routes: runs."""

from fastapi import APIRouter

router = APIRouter()
