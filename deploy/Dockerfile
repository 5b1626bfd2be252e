# The images of docker-compose.yml. Build from the repository's top folder.
ARG BASE=python:3.13.7-slim-bookworm

FROM ${BASE} AS base
RUN apt-get update \
 && apt-get install --yes --no-install-recommends curl \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 10001 --no-create-home --home-dir /data service \
 && install -d --owner=service --mode=700 /data /keys

FROM base AS packages
COPY requirements.lock /tmp/
RUN python3 -m venv /opt/midwatch \
 && /opt/midwatch/bin/pip install --no-cache-dir --no-deps --require-hashes -r /tmp/requirements.lock
ENV PATH=/opt/midwatch/bin:$PATH

# The same programs that `midwatch up` runs. MinIO no longer publishes an image of its own.
FROM packages AS programs
WORKDIR /src
COPY midwatch/model/errors.py midwatch/model/
COPY midwatch/sandbox/conda.py midwatch/sandbox/
COPY midwatch/stack/programs.py midwatch/stack/progress.py midwatch/stack/
RUN python -c 'import shutil; from midwatch.stack.programs import MINIO, TEMPORAL; \
[shutil.copy(program.path(), "/opt") for program in (MINIO, TEMPORAL)]'

FROM base AS minio
COPY --from=programs /opt/minio /usr/local/bin/
USER service

FROM base AS temporal
COPY --from=programs /opt/temporal /usr/local/bin/
USER service

FROM packages AS midwatch
COPY . /src
RUN pip install --no-cache-dir --no-deps --no-build-isolation /src && rm -rf /src
ENV MIDWATCH_HOME=/data MIDWATCH_MASTER_KEY_FILE=/keys/master.key
USER service
ENTRYPOINT ["midwatch"]
