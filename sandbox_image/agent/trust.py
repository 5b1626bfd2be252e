"""Makes the image's TLS clients trust the gateway, including those with a trust store of their own.

`prepare` does most of this during the image build, so that a job's start writes only a few files.
"""

import os
import time

from midwatch.sandbox_image import layout

_OTHER_STORES = "/opt/midwatch/trust-stores"  # Paths that `prepare` found, separated by NUL.
_JKS_MAGIC = b"\xfe\xed\xfe\xed\x00\x00\x00\x02"
_JKS_KEY = "changeit".encode("utf-16-be") + b"Mighty Aphrodite"  # Fixed by the format and the JDK.
_SHA1_BYTES = 20
# Copies of the public authorities that packages carry.
_PEM_COPIES = ("/certifi/cacert.pem", "/data/ca-certificates.crt")  # The second is Stripe's.
_BROWSER_POLICIES = {"/etc/chromium": "/etc/chromium", "/opt/google/chrome": "/etc/opt/chrome"}


def add(ca_pem: str) -> None:
    """Trust this certificate authority. Called as a job starts."""
    with open(layout.CA_BUNDLE, "ab") as bundle:
        bundle.write(b"\n" + ca_pem.encode())
    with open(_OTHER_STORES, "rb") as file:
        stores = file.read().split(b"\0")[:-1]
    encoded = "".join(line for line in ca_pem.splitlines() if not line.startswith("-----"))
    for path in stores:
        if path.endswith(b".json"):
            with open(path, "wb") as policy:
                policy.write(b'{"CACertificates": ["%s"]}' % encoded.encode())
        else:
            _add_to_java_store(path, encoded)


def _add_to_java_store(path: bytes, encoded: str) -> None:
    """Append an entry to a JKS file. `keytool` would add a second to every start."""
    import binascii
    import hashlib

    certificate = binascii.a2b_base64(encoded)
    with open(path, "r+b") as file:
        file.seek(len(_JKS_MAGIC))
        count, entries = int.from_bytes(file.read(4)), file.read()[:-_SHA1_BYTES]
        entry = (2).to_bytes(4) + b"\x00\x08midwatch" + int(time.time() * 1000).to_bytes(8)
        entry += b"\x00\x05X.509" + len(certificate).to_bytes(4) + certificate
        content = _JKS_MAGIC + (count + 1).to_bytes(4) + entries + entry
        file.seek(0)
        file.write(content + hashlib.sha1(_JKS_KEY + content).digest())


def prepare() -> None:
    """Link packages' own bundles to the system's, and list the stores that `add` must write."""
    stores = []
    for installed, configured in _BROWSER_POLICIES.items():
        if os.path.isdir(installed):
            os.makedirs(f"{configured}/policies/managed", exist_ok=True)
            stores.append(f"{configured}/policies/managed/midwatch.json")
    for path in _files("/etc/ssl", "/opt", "/usr", "/app", "/srv"):
        if path.endswith(_PEM_COPIES) and os.path.exists(layout.CA_BUNDLE):
            os.unlink(path)
            os.symlink(layout.CA_BUNDLE, path)
        elif path.endswith("/cacerts"):
            with open(path, "rb") as file:
                if file.read(len(_JKS_MAGIC)) == _JKS_MAGIC:
                    stores.append(path)
    with open(_OTHER_STORES, "wb") as listing:
        listing.writelines(os.fsencode(path) + b"\0" for path in stores)
    _install_python_hook()


def _files(*folders: str) -> list[str]:
    """The regular files below these folders."""
    found = []
    for folder in filter(os.path.isdir, folders):
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    found += _files(entry.path)
                elif entry.is_file(follow_symlinks=False):
                    found.append(entry.path)
    return found


def _install_python_hook() -> None:
    """Debian's Python imports this file at every start anyway, in a virtual environment too."""
    import py_compile

    path = os.path.join(os.path.dirname(os.__file__), "sitecustomize.py")
    with open(os.path.join(os.path.dirname(__file__), "sitecustomize.py"), "rb") as hook:
        source = hook.read()
    with open(path, "ab") as file:
        file.write(b"\n" + source)
    py_compile.compile(path, doraise=True)
