"""Routes: secrets."""

from fastapi import APIRouter

router = APIRouter()
