"""Where the credentials for the bucket come from: the settings, AWS's variables, or an IAM role."""

import os

import urllib3
from minio.credentials.credentials import Credentials
from minio.credentials.providers import EnvAWSProvider, IamAwsProvider, Provider, StaticProvider

from midwatch.model.errors import Invalid, Unavailable
from midwatch.settings import Settings

_WEB_IDENTITY = "AWS_WEB_IDENTITY_TOKEN_FILE"
_CONTAINER = ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI")
_METADATA_ENDPOINT = "AWS_EC2_METADATA_SERVICE_ENDPOINT"


def provider_for(settings: Settings) -> Provider | None:
    """None means unsigned requests. No metadata service is asked unless something names it."""
    if settings.s3_access_key:
        secret, token = settings.s3_secret_key, settings.s3_session_token
        if not secret:
            raise Invalid("MIDWATCH_S3_ACCESS_KEY needs its secret; set MIDWATCH_S3_SECRET_KEY.")
        return StaticProvider(
            settings.s3_access_key, secret.get_secret_value(), token.get_secret_value() or None
        )
    if "s3_url" not in settings.model_fields_set:
        return None  # The embedded store, before `up` has made its keys.
    if os.environ.get("AWS_ACCESS_KEY_ID") and os.environ.get("AWS_SECRET_ACCESS_KEY"):
        return EnvAWSProvider()
    if os.environ.get(_WEB_IDENTITY):
        return _Role(os.environ.get("AWS_ENDPOINT_URL_STS"))
    if any(map(os.environ.get, _CONTAINER)):
        return _Role(None)
    if (endpoint := os.environ.get(_METADATA_ENDPOINT, "")) or settings.s3_instance_role:
        return _Role(endpoint.rstrip("/"))
    return None


class _Role(IamAwsProvider):
    """Adds timeouts, and an error that quotes no URL, since that can hold an identity token."""

    def __init__(self, endpoint: str | None) -> None:
        retries = urllib3.Retry(2, backoff_factor=0.2, status_forcelist=(500, 502, 503, 504))
        http = urllib3.PoolManager(timeout=3, retries=retries)
        super().__init__(custom_endpoint=endpoint, http_client=http)

    def retrieve(self) -> Credentials:
        try:
            return super().retrieve()
        except (ValueError, KeyError, OSError, urllib3.exceptions.HTTPError) as error:
            raise Unavailable(
                f"The IAM role gave no credentials for the file store ({type(error).__name__}); "
                "check that this host has a role, or set MIDWATCH_S3_ACCESS_KEY."
            ) from None
