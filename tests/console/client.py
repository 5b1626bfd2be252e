"""The console without a browser."""

import re
from html.parser import HTMLParser

import httpx

from midwatch.model.runs.run import Status, Trigger
from midwatch.records import attempts, runs
from midwatch.service.runs import lifecycle
from midwatch.service.runs.ownership import Workflow
from tests.support import web


class ConsoleClient(httpx.Client):
    def __init__(self, url):
        super().__init__(base_url=url, **web.OPTIONS)

    @property
    def csrf(self):
        return re.search(r'name="csrf" value="(\w+)"', self.get("/sign-in").text)[1]

    def submit(self, path, files=None, **fields):
        return self.post(path, data={"csrf": self.csrf, **fields}, files=files)

    def landing(self, path, files=None, **fields):
        """The page that a form leads to."""
        reply = self.submit(path, files, **fields)
        assert reply.status_code == 303, Page(reply.text).text
        return self.page(reply.headers["Location"])

    def page(self, path, /, **params):
        reply = self.get(path, params=params or None, follow_redirects=True)
        assert reply.status_code == 200, Page(reply.text).text
        return Page(reply.text)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.size, self.text, self.elements = len(html), "", []
        self.feed(str(html))
        self.links = self.values("a", "href")
        self.words = " ".join(self.text.split())

    def values(self, tag, name):
        return [each[name] for found, each in self.elements if found == tag and name in each]

    def field(self, name):
        [value] = [each["value"] for _, each in self.elements if each.get("name") == name]
        return value

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def add_run(ctx, tenant, task, **columns):
    """A run's row, as a worker would have it. Nothing runs."""
    with ctx.db.write(tenant.id) as tx:
        run = lifecycle.create(
            ctx, tx, lifecycle.NewRun(tenant.id, task, Trigger.API, "key:test"), Workflow(task, "1")
        )
        run = runs.update(tx, run.id, **{"status": Status.RUNNING, "attempt": 1} | columns)
        attempts.insert(tx, run.current, "host", ctx.now())
        return run
