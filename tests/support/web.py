"""httpx for the tests' own servers: with no proxy, and with a timeout that a busy machine meets."""

from functools import partial

import httpx

OPTIONS = {"trust_env": False, "timeout": 120}

get = partial(httpx.get, **OPTIONS)
post = partial(httpx.post, **OPTIONS)
client = partial(httpx.Client, **OPTIONS)
