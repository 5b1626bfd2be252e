import socket
import threading
from contextlib import contextmanager

import uvicorn

from tests.support import eventually


@contextmanager
def serving(app, *, websockets=False):
    """Serves it on a free port of loopback. Gives its URL."""
    ws = "websockets-sansio" if websockets else "none"
    config = uvicorn.Config(app, log_config=None, ws=ws, timeout_graceful_shutdown=2)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            eventually(lambda: server.started, interval=0.01)
            yield url
        finally:
            server.should_exit = True
            thread.join()
