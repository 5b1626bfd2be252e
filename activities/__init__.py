"""One thin module per step of a run. The logic lives in midwatch.service."""
