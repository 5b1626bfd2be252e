"""Routes: tasks."""

from fastapi import APIRouter

router = APIRouter()
