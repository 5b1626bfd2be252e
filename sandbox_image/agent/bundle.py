"""Bundles the bytecode of every module that the agent imports at startup into one file.

Under gVisor, finding and opening some sixty modules costs more than running them does. This module
is imported first, so it imports only built-in modules.
"""

import gc
import marshal
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import CodeType, ModuleType

_FILE = "/opt/midwatch/bundle"


def write() -> None:
    """Call this as the image is built, in a Python that has imported nothing else."""
    from midwatch.sandbox_image.agent import main  # noqa: F401

    modules = {}
    for name, module in list(sys.modules.items()):
        spec = getattr(module, "__spec__", None)
        if spec and spec.name == name and spec.cached and hasattr(spec.loader, "get_code"):
            modules[name] = (spec.loader.get_code(name), spec.submodule_search_locations)
    with open(_FILE, "wb") as file:
        marshal.dump(modules, file)


def start() -> None:
    gc.disable()  # Importing leaves no garbage.
    sys.meta_path.insert(0, importer := _Importer())
    from midwatch.sandbox_image.agent.main import main

    sys.meta_path.remove(importer)
    gc.freeze()
    gc.enable()
    main()


class _Importer:
    def __init__(self) -> None:
        with open(_FILE, "rb", buffering=0) as file:
            self._modules: dict[str, tuple[CodeType, list[str] | None]] = marshal.loads(file.read())

    def find_spec(self, name: str, *_: object) -> "ModuleSpec | None":
        if name not in self._modules:
            return None
        code, folders = self._modules[name]
        spec = type(__spec__)(name, self, origin=code.co_filename)  # type: ignore[arg-type]
        spec.submodule_search_locations, spec.has_location = folders, True
        return spec

    def create_module(self, _spec: "ModuleSpec") -> None:
        """Use the default module creation."""

    def exec_module(self, module: "ModuleType") -> None:
        exec(self._modules.pop(module.__name__)[0], vars(module))
