"""A Python index and an npm registry on loopback, and small packages to put in them."""

import base64
import hashlib
import io
import json
import re
import tarfile
import zipfile
from urllib.parse import unquote


def wheel(name, version, source="", requires=(), command=None):
    """A file's name and content. The module has `VERSION`, and `command` prints that."""
    module, info = name.replace("-", "_"), f"{name.replace('-', '_')}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {requirement}\n" for requirement in requires)
    files = {
        f"{module}.py": f"VERSION = {version!r}\ndef main(): print({name!r}, VERSION)\n{source}",
        f"{info}/METADATA": f"{_metadata(name, version)}Provides-Extra: more\n{needs}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    if command:
        files[f"{info}/entry_points.txt"] = f"[console_scripts]\n{command} = {module}:main\n"
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for path, text in files.items():
            archive.writestr(zipfile.ZipInfo(path), text)
    return f"{module}-{version}-py3-none-any.whl", content.getvalue()


def sdist(name, version, while_building):
    """A source package, whose build runs this Python code."""
    built, content = wheel(name, version)
    backend = (
        f"import shutil\n{while_building}\n"
        "def build_wheel(folder, config_settings=None, metadata_directory=None):\n"
        f"    shutil.copy({built!r}, folder)\n    return {built!r}\n"
    )
    system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    files = {
        "PKG-INFO": _metadata(name, version),
        "pyproject.toml": system,
        "backend.py": backend,
        built: content,
    }
    top = f"{name.replace('-', '_')}-{version}"
    return f"{top}.tar.gz", _tar(top, files)


def npm_package(name, version, files=(), **manifest):
    """Its manifest and its archive. By default it is a CommonJS module that exports `version`."""
    manifest = {"name": name, "version": version, **manifest}
    own = {"package.json": json.dumps(manifest), "index.js": f"exports.version = '{version}'"}
    return manifest, _tar("package", own | dict(files))


class PythonIndex:
    """With a `password`, it answers only those who log in."""

    def __init__(self, host, files=(), password=None):
        self.host, self.url, self.password = host, f"{host.url}/simple", password
        self.files = dict(files)
        host.serve(self._answer)

    def add(self, *files):
        self.files.update(files)

    def add_folder(self, folder):
        self.add(*((path.name, path.read_bytes()) for path in folder.glob("*.whl")))

    def _answer(self, request):
        login = base64.b64decode((request.headers["Authorization"] or "")[6:]).decode()
        if self.password and login.partition(":")[2] != self.password:
            return 401, {"WWW-Authenticate": "Basic"}, ""
        _, kind, name, *_ = unquote(request.target).split("/")
        if kind == "files":
            return self.files[name]
        links = [
            f'<a href="/files/{file}#sha256={hashlib.sha256(content).hexdigest()}">{file}</a>'
            for file, content in list(self.files.items())
            if re.sub(r"[_.]+", "-", file.partition("-")[0]).lower() == name
        ]
        return 200 if links else 404, {"Content-Type": "text/html"}, "".join(links)


class NpmRegistry:
    """With a `token`, it answers only those who send it."""

    def __init__(self, host, packages=(), token=None):
        self.host, self.url, self.token = host, host.url, token
        self._versions, self._archives = {}, {}
        self.add(*packages)
        host.serve(self._answer)

    def add(self, *packages):
        for manifest, archive in packages:
            name, version = manifest["name"], manifest["version"]
            path = f"/{name}/-/{name.rpartition('/')[2]}-{version}.tgz"
            integrity = "sha512-" + base64.b64encode(hashlib.sha512(archive).digest()).decode()
            dist = {"tarball": self.url + path, "integrity": integrity}
            self._versions.setdefault(name, {})[version] = manifest | {"dist": dist}
            self._archives[path] = archive

    def lock(self, **versions):
        """The package-lock.json that npm writes for these packages, which need no others."""
        packages = {"": {"dependencies": dict.fromkeys(versions, "*")}}
        for name, version in versions.items():
            dist = self._versions[name][version]["dist"]
            found = {"resolved": dist["tarball"], "integrity": dist["integrity"]}
            packages[f"node_modules/{name}"] = {"version": version, **found}
        return json.dumps({"lockfileVersion": 3, "requires": True, "packages": packages})

    def _answer(self, request):
        if self.token and request.headers["Authorization"] != f"Bearer {self.token}":
            return 401, {}, "{}"
        path = unquote(request.target)
        if path in self._archives:
            return self._archives[path]
        if not (versions := self._versions.get(path[1:])):
            return 404, {}, '{"error": "Not found"}'
        document = {
            "name": path[1:],
            "versions": versions,
            "dist-tags": {"latest": [*versions][-1]},
        }
        return 200, {"Content-Type": "application/json"}, json.dumps(document)


def _metadata(name, version):
    return f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"


def _tar(top, files):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        for path, data in files.items():
            data = data.encode() if isinstance(data, str) else data
            member = tarfile.TarInfo(f"{top}/{path}")
            member.size, member.mode, member.mtime = len(data), 0o755, 10**9
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()
