"""Points certifi and the Stripe SDK at the system's authorities, wherever a job installs them.

Midwatch appends this file to the image's sitecustomize.py, so it imports only built-in modules.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
# For each module, the attribute that names its own bundle, and the value that replaces it.
_PATCHES = {"certifi.core": ("where", lambda: _BUNDLE), "stripe": ("ca_bundle_path", _BUNDLE)}


class _PatchingFinder:
    def find_spec(
        self, name: str, path: "list[str] | None" = None, _target: object = None
    ) -> "ModuleSpec | None":
        if name not in _PATCHES:
            return None
        from importlib.machinery import PathFinder, SourceFileLoader

        class PatchingLoader(SourceFileLoader):
            def exec_module(self, module: "ModuleType") -> None:
                super().exec_module(module)
                setattr(module, *_PATCHES[name])

        spec = PathFinder.find_spec(name, path)
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        spec.loader = PatchingLoader(name, spec.loader.path)
        return spec


sys.meta_path.insert(0, _PatchingFinder())  # type: ignore[arg-type]
