"""A run from request to record: admission, scheduling, control and settlement."""
