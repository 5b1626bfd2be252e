"""Turns a queued delivery into a message with attachments, after a leak check of each part."""

from contextlib import suppress
from urllib.parse import urlencode

from midwatch.model.errors import Invalid, NotFound
from midwatch.model.files import paths
from midwatch.model.files.tree import find
from midwatch.model.notifications import RESULT
from midwatch.model.runs.deliveries import MAX_ATTACHED, is_message, plain
from midwatch.model.runs.run import DeliveredFile, Delivery
from midwatch.model.secrets.leaks import Detector, Scan
from midwatch.model.text.escape import decode_file, visible
from midwatch.model.units import format_time, pluralize
from midwatch.records import deliveries, runs
from midwatch.records.database import Transaction
from midwatch.records.notifications import Notification
from midwatch.service.context import Context
from midwatch.service.notifications import delivery
from midwatch.service.notifications.delivery import Prepared
from midwatch.service.notifications.sender.messages import Attachment, Message, SendResult
from midwatch.service.results.products import Products
from midwatch.service.workspaces import protected
from midwatch.service.workspaces.store import Store

_BATCH = 4  # Each may hold MAX_ATTACHED in memory.


def send_pending(ctx: Context) -> None:
    """Periodic, and apart from other notifications, which large attachments would delay."""
    delivery.send_ready(ctx, [RESULT], _prepare, _BATCH)


def _prepare(ctx: Context, notification: Notification) -> Prepared:
    with ctx.db.read() as tx:
        run = runs.find(tx, id=notification.run_id)
    if run is None:
        raise NotFound("The run was removed before its result was sent.")
    [planned] = [each for each in run.deliveries or () if each["channel"] == notification.channel]
    draft = _Draft(Products(Store(ctx, run.tenant_id), run), planned)
    return Prepared(draft.message(), draft.record_sent)


class _Draft:
    def __init__(self, products: Products, planned: Delivery) -> None:
        self._products, self._planned = products, planned
        self._ctx, self._run = products.store.ctx, products.run
        self._detector = Detector()
        self._detector.set_values(protected.secrets_in(products.store, products.tree))
        self._text: str | None = None
        self._attachments: list[Attachment] = []
        self._footer = [f"{self._ctx.settings.link_base}/runs/{self._run.id}"]
        self._withheld: list[str] = []
        self._files: list[DeliveredFile] = []

    def message(self) -> Message:
        if self._planned["output"]:
            text = self._products.stdout
            self._text = text if self._is_clean("The output", text.encode()) else ""
        self._files = [self._add(file["path"]) for file in self._planned["files"]]
        if more := self._planned["more_files"]:
            self._footer.append(f"The run's page has {pluralize(more, 'more file')}.")
        body = "\n\n".join(filter(None, [*self._withheld, self._text]))
        title, footer = f"{self._run.task} finished", "\n".join(self._footer)
        return Message(RESULT, title, body, footer, tuple(self._attachments))

    def record_sent(self, tx: Transaction, result: SendResult) -> None:
        for file in self._files:
            if file["sent_as"] == "attachment" and not result.attached:
                file["sent_as"] = "link"
        deliveries.update(
            tx,
            self._run.id,
            self._planned["channel"],
            status="sent",
            files=self._files,
            sent_at=format_time(self._ctx.now()),
            error=" ".join(self._withheld) or None,
        )

    def _add(self, path: str) -> DeliveredFile:
        store, name = self._products.store, visible(path.rpartition("/")[2])
        if not self._is_clean("A file", paths.from_text(path)):  # Its name and link are sent too.
            return {"path": path, "sent_as": "withheld"}
        node = find(store.trees, self._products.tree, paths.from_text(path))
        query = urlencode({"path": path, "run": self._run.id})
        link = f"{self._ctx.settings.link_base}/files/{self._run.workspace}?{query}"
        room = MAX_ATTACHED - sum(len(each.content) for each in self._attachments)
        if node is None or node.size > room:
            self._footer.append(f"{name}: {link}")
            return {"path": path, "sent_as": "link"}
        content = b"".join(store.reader.content(node))
        if not self._is_clean(name, content):
            return {"path": path, "sent_as": "withheld"}
        if self._text is None and is_message(path, node.size):
            with suppress(Invalid):  # Text in another encoding is attached as it is.
                text = plain(decode_file(content, name))
                if not self._is_clean(name, text.encode()):
                    return {"path": path, "sent_as": "withheld"}
                self._text = text
                return {"path": path, "sent_as": "message"}
        self._attachments.append(Attachment(name, content, link))
        return {"path": path, "sent_as": "attachment"}

    def _is_clean(self, name: str, content: bytes) -> bool:
        if found := Scan(self._detector).feed(content):
            self._withheld.append(f"{name} was withheld, as it has {found}.")
        return not found
