"""Routes: control."""

from fastapi import APIRouter

router = APIRouter()
