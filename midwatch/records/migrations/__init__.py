"""Brings a database, empty or of any earlier release, up to this release's schema."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from midwatch.model.errors import Conflict
from midwatch.records.database import Database


def migrate(database: Database) -> None:
    config = Config()
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    with database.write("schema") as tx:
        config.attributes["connection"] = tx
        try:
            command.upgrade(config, "head")
        except CommandError as error:
            raise Conflict(
                f"The database was written by a newer Midwatch ({error}); upgrade this one."
            ) from None
