"""Routes: schedules."""

from fastapi import APIRouter

router = APIRouter()
