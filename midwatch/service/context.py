"""A process's connections to the services of one installation."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime

from midwatch.records.database import Database
from midwatch.service.temporal_client import Temporal
from midwatch.settings import Settings
from midwatch.storage.bucket import Bucket
from midwatch.storage.keyring import Keyring


@dataclass(eq=False)
class Context:
    settings: Settings
    db: Database
    bucket: Bucket
    keyring: Keyring
    temporal: Temporal

    def now(self) -> datetime:
        return datetime.now(UTC)


@contextmanager
def open_context(settings: Settings) -> Iterator[Context]:
    with closing(Bucket(settings)) as bucket:
        keyring = Keyring(bucket, settings.master_key_path)
        with (
            # Audit entries need the tenant's key, which must not be fetched under a write lock.
            closing(Database(settings.records_url, before_write=keyring.preload)) as db,
            closing(Temporal(settings, keyring)) as temporal,
        ):
            yield Context(settings, db, bucket, keyring, temporal)
