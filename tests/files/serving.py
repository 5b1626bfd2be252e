import socket
import threading
from contextlib import closing, contextmanager

import uvicorn

from midwatch.api.app import create_app
from midwatch.model.access import Role
from midwatch.service import keys
from tests.support.cli import Cli


@contextmanager
def serving(site, tenant, folder):
    key = keys.create(site, keys.INSTALLATION, tenant.name, Role.OWNER)["key"]
    server = uvicorn.Server(uvicorn.Config(create_app(site), log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            with closing(Cli(folder, {"MIDWATCH_URL": url, "MIDWATCH_API_KEY": key})) as cli:
                yield cli
        finally:
            server.should_exit = True
            thread.join()
