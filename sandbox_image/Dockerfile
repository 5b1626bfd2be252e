# What a job finds installed. agent/Dockerfile puts the guest agent on top of this image, as it
# does on an operator's own, so that a change to the agent never installs these packages again.
ARG BASE=debian:trixie-slim
FROM ${BASE}

# A sandbox lasts for one run, so pip has no system to protect, and may install into HOME.
RUN printf 'path-exclude=/usr/share/%s/*\n' doc info locale man > /etc/dpkg/dpkg.cfg.d/midwatch \
 && apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        -o Dpkg::Options::=--force-unsafe-io \
        bash ca-certificates curl git jq libpq5 netbase openssh-client procps \
        python-is-python3 python3 python3-pip python3-venv sqlite3 tzdata \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/* /usr/lib/python3*/EXTERNALLY-MANAGED \
 && git config --system user.name Midwatch \
 && git config --system user.email job@midwatch.invalid \
 && git config --system init.defaultBranch main

# Debian has no uv, and its Node and PostgreSQL are too old. midwatch/sandbox/built_in_images.py
# takes them from conda-forge. Only these commands go on PATH, so that none of Debian's is hidden.
COPY tools /opt/tools
RUN for name in node npm npx uv uvx psql pg_dump pg_dumpall pg_restore pg_isready pg_basebackup \
        pgbench createdb dropdb createuser dropuser clusterdb reindexdb vacuumdb; \
    do test -x /opt/tools/bin/$name && ln -sf /opt/tools/bin/$name /usr/bin/ || exit 1; done \
 && ln -sf node /usr/bin/nodejs \
 && echo prefix=/usr/local > /opt/tools/lib/node_modules/npm/npmrc \
 && npm --version && pg_dump --version && uv --version && rm -rf /root/.npm /tmp/*
