"""Takes secrets out of a job's text before it is stored."""

import re
from collections.abc import Iterable

from midwatch.gateway.credentials.scrubber import Scrubber, spellings
from midwatch.gateway.credentials.vault import SecretCache
from midwatch.gateway.tokens import MARKER
from midwatch.model.secrets.key_patterns import find_keys
from midwatch.model.secrets.leaks import Detector, Scan

_WITHHELD = "[withheld]"
_WHOLLY_WITHHELD = "[withheld, as it holds an encoded secret]"
_MAX_KEYS = 200
_TOKEN = re.compile(re.escape(MARKER).encode() + rb"[\w.-]*")
_PRIVATE_KEY = re.compile(
    rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?:.*?-----END [A-Z ]{0,20}PRIVATE KEY-----|.*)",
    re.DOTALL,
)


class Redactor:
    """Redacts the run's secrets and token, its workspace's secrets, and well-known key formats."""

    def __init__(self, cache: SecretCache) -> None:
        self._cache = cache
        self._detector = Detector()
        self._in_workspace: tuple[bytes, ...] = ()

    def set_workspace_secrets(self, values: Iterable[bytes], detector: Detector) -> None:
        """`detector` finds these values."""
        self._in_workspace, self._detector = tuple(values), detector

    def __call__(self, text: str) -> str:
        """Blocks for a long text."""
        data = self._cache.scrubber_of_all.clean(text.encode(errors="replace"))
        data = _TOKEN.sub(_WITHHELD.encode(), data)
        if Scan(self._detector).feed(data):
            data = self._without_findings(data)
            if Scan(self._detector).feed(data):
                return _WHOLLY_WITHHELD
        return data.decode(errors="replace")

    def _without_findings(self, data: bytes) -> bytes:
        pairs: dict[bytes, bytes] = {}
        for value in self._in_workspace:
            pairs |= spellings(value.decode(errors="replace"), _WITHHELD)
        data = _PRIVATE_KEY.sub(_WITHHELD.encode(), Scrubber(pairs).clean(data))
        keys = {key for _, key in find_keys(data)}
        if len(keys) > _MAX_KEYS:
            return data
        return Scrubber(dict.fromkeys(keys, _WITHHELD.encode())).clean(data)
