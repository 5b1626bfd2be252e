"""One-time links to the console, and its sessions. Of each token, only a hash is kept."""

from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Literal

import sqlalchemy as sa

from midwatch.records.database import Transaction
from midwatch.records.schema import Time, metadata

sign_ins = sa.Table(
    "sign_ins",
    metadata,
    sa.Column("sha256", sa.LargeBinary, primary_key=True),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("key_id", sa.Text, nullable=False),
    sa.Column("tenant_id", sa.Text, sa.ForeignKey("tenants.id", ondelete="CASCADE")),
    sa.Column("expires_at", Time, nullable=False, index=True),
)

Kind = Literal["link", "session"]


@dataclass(frozen=True)
class SignIn:
    sha256: bytes
    kind: Kind
    key_id: str
    tenant_id: str | None  # Set where an operator's key is confined to one tenant.
    expires_at: datetime


def insert(tx: Transaction, sign_in: SignIn, now: datetime) -> None:
    tx.execute(sa.delete(sign_ins).where(sign_ins.c.expires_at <= now))
    tx.execute(sa.insert(sign_ins), asdict(sign_in))


def find(tx: Transaction, kind: Kind, sha256: bytes, now: datetime) -> SignIn | None:
    query = sa.select(sign_ins).filter_by(kind=kind, sha256=sha256)
    row = tx.execute(query.where(sign_ins.c.expires_at > now)).first()
    return SignIn(**row._asdict()) if row else None


def remove(tx: Transaction, sha256: bytes) -> None:
    tx.execute(sa.delete(sign_ins).filter_by(sha256=sha256))
