"""Where things are inside a sandbox, and who the job is."""

JOB_USER = "job"
JOB_ID = 1000  # Both its user and its group.

WORKSPACE = "/workspace"
SKILL = "/skill"
NOTES = "/midwatch"  # Files that Midwatch writes for the job.
HOME = "/home/job"
TOKEN_FILE = "/run/midwatch/token"
GATES = "/run/midwatch/gates"
CA_FILE = "/etc/ssl/certs/midwatch.pem"
CA_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"

PRIVATE = "/run/midwatch/private"  # Closed to all but the agent.
SOCKETS = f"{PRIVATE}/sockets"  # The only folder that is mounted from the host.
CONTROL_SOCKET = "control.sock"
GATEWAY_SOCKET = "gateway.sock"

# gVisor mounts a tmpfs over an empty /tmp, where one large file would use up the job's memory.
TMP_MARKER = "/tmp/.keep"

ENVIRONMENT = "/opt/environment"  # A task's installed dependencies.
PLATFORM_FILE = "/opt/midwatch/platform"  # What those depend on in the image.
PROGRAMS = "/opt/midwatch/midwatch/sandbox_image"  # This folder, in the image.
