"""The names by which Temporal, and whoever uses its UI, knows a run."""

WORKFLOW = "RunTask"
TASK_QUEUE = "midwatch"
WAKE = "wake"  # The signal that the run's row has changed.
TENANT_ATTRIBUTE = "MidwatchTenant"
TASK_ATTRIBUTE = "MidwatchTask"
PIPELINE_ATTRIBUTE = "MidwatchPipeline"
ATTRIBUTES = (TENANT_ATTRIBUTE, TASK_ATTRIBUTE, PIPELINE_ATTRIBUTE)


def host_queue(host_id: str) -> str:
    """The queue of the steps that need a sandbox on this host."""
    return f"{TASK_QUEUE}-host-{host_id}"
