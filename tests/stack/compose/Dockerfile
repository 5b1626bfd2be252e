# Substitutes for the two images that docker-compose.yml takes from a registry.
ARG BASE

FROM ${BASE} AS python
# This machine's CA certificates, which its package mirror may need.
COPY authorities.pem /usr/local/share/ca-certificates/host.crt
RUN update-ca-certificates
ENV PIP_CERT=/etc/ssl/certs/ca-certificates.crt SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt

FROM ${BASE} AS postgres
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends postgresql \
 && ln -sf /usr/lib/postgresql/*/bin/* /usr/local/bin/ \
 && install -d --owner=postgres --mode=700 /var/lib/postgresql/data
COPY postgres-entrypoint /
ENV PGDATA=/var/lib/postgresql/data
USER postgres
ENTRYPOINT ["bash", "/postgres-entrypoint"]
