"""A mitmproxy addon that puts the real key in place of the placeholder."""

from mitmproxy import ctx


def load(loader):
    loader.add_option("real_key", str, "", "The key that the server expects.")


def requestheaders(flow):
    headers = flow.request.headers
    headers["Authorization"] = headers["Authorization"].replace("placeholder", ctx.options.real_key)
