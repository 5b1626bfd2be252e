"""Usage as CSV, for the command and the console alike."""

import csv
import io
from collections.abc import Iterable, Mapping

from midwatch.model.billing.usage import Grouping, Quantities

_FORMULA_STARTS = ("=", "+", "-", "@")


def usage_csv(rows: Iterable[Mapping[str, object]], by: Grouping = "month") -> str:
    """RFC 4180, with a header even if there is no row."""
    columns = [
        *("tenant", "tier", "month"),
        *(() if by == "month" else (by,)),
        *("final", "runs", "runs_limit"),
        *(name for name in Quantities.__annotations__ if name != "runs"),
        *("billing_id", "tenant_id"),
    ]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    writer.writerows([_cell(row[column]) for column in columns] for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS):
        return f"'{value}"  # Quotes alone do not keep a spreadsheet from evaluating it.
    return value
