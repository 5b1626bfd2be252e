"""The worker process: wiring, warm pool and reaper."""
