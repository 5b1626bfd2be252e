"""Which server the client talks to, and with which key."""

import json
import os
import tomllib
from pathlib import Path
from typing import Any

from midwatch.home import default_home, write_private
from midwatch.model.errors import Invalid, Unauthenticated
from midwatch.model.text.escape import decode_file


def save(url: str, key: str, home: Path | None = None) -> None:
    login = json.dumps({"url": url.rstrip("/"), "api_key": key})
    write_private((home or default_home()) / "login.json", login.encode())


def resolve(url: str | None, key: str | None) -> tuple[str, str]:
    """Fill in what is not given: from the environment, `config.toml`, then the saved login."""
    url = url or os.environ.get("MIDWATCH_URL")
    key = key or os.environ.get("MIDWATCH_API_KEY")
    for name in () if url and key else ("config.toml", "login.json"):
        stored = _read(default_home() / name)
        url = url or stored.get("url")
        # A stored key goes only to the server that it was stored for.
        if str(stored.get("url", url)).rstrip("/") == str(url).rstrip("/"):
            key = key or stored.get("api_key")
    if not url:
        raise Unauthenticated(
            "No server is known; start one with `midwatch up`, or run `midwatch login URL`."
        )
    if not key:
        raise Unauthenticated(f"No key is known for {url}; run `midwatch login {url}`.")
    return str(url).rstrip("/"), str(key).strip()


def _read(path: Path) -> dict[str, Any]:
    try:
        text = decode_file(path.read_bytes(), str(path))
        stored = tomllib.loads(text) if path.suffix == ".toml" else json.loads(text)
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise Invalid(f"{path} cannot be read ({error}); correct or remove it.") from None
    return {name.lower().removeprefix("midwatch_"): value for name, value in stored.items()}
