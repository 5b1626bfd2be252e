# What a job finds installed. agent/Dockerfile puts the guest agent on top of this image, as it
# does on an operator's own, so that a change to the agent never installs these packages again.
ARG BASE=debian:bookworm-slim
FROM ${BASE}

# A sandbox lasts for one run, so pip has no system to protect, and may install into HOME.
RUN printf 'path-exclude=/usr/share/%s/*\n' doc info locale man > /etc/dpkg/dpkg.cfg.d/midwatch \
 && apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        -o Dpkg::Options::=--force-unsafe-io \
        bash ca-certificates curl git jq netbase nodejs npm postgresql-client procps \
        python-is-python3 python3 python3-pip python3-venv sqlite3 tzdata \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/* /usr/lib/python3*/EXTERNALLY-MANAGED \
 && git config --system user.name Midwatch \
 && git config --system user.email job@midwatch.invalid \
 && git config --system init.defaultBranch main
