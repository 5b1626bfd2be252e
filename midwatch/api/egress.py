"""Routes: egress."""

from fastapi import APIRouter

router = APIRouter()
