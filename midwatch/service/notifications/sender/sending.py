"""One delivery through Apprise. It confines the process that it runs in."""

import ipaddress
import logging
import mimetypes
import re
import sys
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any, NoReturn

from apprise import (
    Apprise,
    AppriseAsset,
    AppriseAttachment,
    NotifyBase,
    NotifyFormat,
    NotifyType,
)
from apprise.attachment.memory import AttachMemory
from apprise.plugins import N_MGR, url_to_dict
from apprise.plugins.custom_form import NotifyForm
from apprise.plugins.custom_json import NotifyJSON
from apprise.plugins.custom_xml import NotifyXML
from apprise.plugins.email import NotifyEmail
from apprise.plugins.ntfy import NotifyNtfy

from midwatch.model.errors import Invalid
from midwatch.model.network.addresses import is_public
from midwatch.model.notifications import OUTAGE, OUTAGE_OVER, RESULT, escape_chat_markup, fitted
from midwatch.service.notifications.sender.confinement import Confinement, not_public
from midwatch.service.notifications.sender.messages import Attachment, Envelope, Message, SendResult

# These show text as it is. Any other may be a chat, which finds mentions and links in it.
_LITERAL = (NotifyEmail, NotifyForm, NotifyJSON, NotifyNtfy, NotifyXML)
_TYPES = {
    "failed": NotifyType.FAILURE,
    "refused": NotifyType.FAILURE,
    "missed": NotifyType.FAILURE,
    "recovered": NotifyType.SUCCESS,
    OUTAGE: NotifyType.FAILURE,
    OUTAGE_OVER: NotifyType.SUCCESS,
    RESULT: NotifyType.SUCCESS,
    "backfill": NotifyType.INFO,
    "test": NotifyType.INFO,
}
_NTFY_LIMIT = 4000  # Its servers turn a longer message into an attachment.
_ATTACHMENT_REFUSED = ("status 400", "status 413", "status 415", "code 552")
_CAUSES = {
    r"\berror=([1-5][0-9]{2})\b": r"the service answered with status \1",
    r"Exception: .*?\(([45][0-9]{2}), b": r"the mail server answered with code \1",
    r"CERTIFICATE_VERIFY_FAILED": "the service's certificate is not trusted",
    r"STARTTLS extension not supported|\[SSL": "the service does not speak TLS on that port",
    r"\[Errno -[0-9]\]": "the host's name does not resolve",
    r"Connection refused": "the connection was refused",
    r"timed out": "the service did not answer in time",
}


def send(envelope: Envelope) -> SendResult:
    mimetypes.init()  # Apprise would do this later, when no file may be read.
    confinement = Confinement(dict(envelope.mapped))
    confinement.install()
    try:
        plugin = _plugin(envelope)
    except Invalid as error:
        return SendResult(error=str(error))
    if (message := envelope.message) is None:
        return SendResult(str(plugin.service_name))
    attach = bool(message.attachments and plugin.attachment_support)
    cause = _notify(plugin, message, attach=attach)
    if attach and cause and cause.endswith(_ATTACHMENT_REFUSED):
        cause = _notify(plugin, message, attach=(attach := False))
    return SendResult(str(plugin.service_name), cause and (confinement.refusal or cause), attach)


def _plugin(envelope: Envelope) -> NotifyBase:
    # Every option that names a template or a key file loads it through this.
    AppriseAttachment.add = _refuse_files  # type: ignore[method-assign]
    asset = AppriseAsset(async_mode=False, pgp_autogen=False, pem_autogen=False)
    asset.app_id = asset.app_desc = "Midwatch"
    try:
        parts = url_to_dict(envelope.url)  # type: ignore[no-untyped-call]
        _check_kind(N_MGR[parts["schema"]])  # Before the plugin's constructor runs.
        plugin = Apprise.instantiate(parts, asset=asset, suppress_exceptions=False)
    except Invalid:
        raise
    except Exception:  # Each plugin has its own way to fail, and its message may hold a token.
        plugin = None
    if plugin is None:
        raise Invalid("Apprise knows no such service, or the URL lacks a part that it needs")
    host = getattr(plugin, "smtp_host", None) or plugin.host or ""
    if _is_plainly_local(host) and not any(host == name for (name, _), _ in envelope.mapped):
        raise Invalid(not_public(host))
    return plugin


def _notify(plugin: NotifyBase, message: Message, *, attach: bool) -> str | None:
    """Why it failed, if it did."""
    links = [] if attach else [f"{each.name}: {each.link}" for each in message.attachments]
    texts = [message.title, message.body, "\n".join(filter(None, [message.footer, *links]))]
    title, body, footer = texts if isinstance(plugin, _LITERAL) else map(escape_chat_markup, texts)
    if footer:
        limit = _NTFY_LIMIT if isinstance(plugin, NotifyNtfy) else plugin.body_maxlen
        body = fitted(body, footer, limit - len(title.encode()))
    files = AppriseAttachment()
    files.attachments.extend(map(_in_memory, message.attachments if attach else ()))
    apprise = Apprise(plugin)
    logging.getLogger("apprise").setLevel(logging.DEBUG)  # Only this level logs the cause.
    kind = _TYPES.get(message.kind, NotifyType.WARNING)
    result = apprise.notify(
        body, title, kind, NotifyFormat.TEXT, attach=files or None, log_level=logging.DEBUG
    )
    if result:
        return None
    # The log also has the payload, in which a job's output could pose as a cause.
    log = "\n".join(
        entry.message
        for entry in result.logs()
        if entry.message.startswith(("Failed", "Socket Exception"))
    )
    for pattern, cause in _CAUSES.items():
        if found := re.search(pattern, log):
            return found.expand(cause)
    return "the service did not take the message"


def _in_memory(attachment: Attachment) -> AttachMemory:
    kind = mimetypes.types_map.get(PurePosixPath(attachment.name).suffix.lower())
    return AttachMemory(attachment.content, attachment.name, kind)  # type: ignore[no-untyped-call]


def _check_kind(kind: type[NotifyBase]) -> None:
    """Refuse plugins that act on the server, or that connect from C and so bypass confinement."""
    own = [sys.modules[base.__module__] for base in kind.__mro__ if base not in NotifyBase.__mro__]
    if not (issubclass(kind, NotifyEmail) or any(hasattr(module, "requests") for module in own)):
        raise Invalid(f"{kind.service_name} is reached by neither mail nor HTTP")


def _is_plainly_local(host: str) -> bool:
    """Gives `channel add` an early error. The confinement is what enforces the rule."""
    with suppress(ValueError):
        return not is_public(str(ipaddress.ip_address(host.strip("[]"))))
    return host.lower() == "localhost"


def _refuse_files(*_: Any, **__: Any) -> NoReturn:
    raise Invalid("it names a template or a key file, and a channel may not read files")
