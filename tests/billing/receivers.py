"""Billing systems on loopback, which follow the rules that Stripe and OpenMeter document."""

import json
import threading
from collections import Counter
from contextlib import contextmanager
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote

from cloudevents.core.bindings.http import HTTPMessage, from_structured_event

KEY = "rk_test_0123456789"
HANG_UP = "accept the event, then hang up without an answer"


class Receiver:
    def __init__(self):
        self.now = None  # The test's clock.
        self.faults = []  # What happens to the next requests: a status, HANG_UP or None.
        self.requests = 0
        self.lock = threading.Lock()


class Stripe(Receiver):
    path = "/v1/billing/meter_events"

    def __init__(self):
        super().__init__()
        self.customers = {"cus_acme", "cus_bolt"}
        self.deleted = {"cus_gone"}
        self.totals = Counter()
        self.rejected = []  # Identifiers of events that were taken, and then not counted.
        self.lookups = []
        self.lookup_fault = None  # A status.
        self._identifiers = {}

    def look_up(self, path):
        assert path.startswith("/v1/customers/")
        self.lookups.append(customer := unquote(path.removeprefix("/v1/customers/")))
        if self.lookup_fault:
            return self.lookup_fault, json.dumps({"error": {"type": "invalid_request_error"}})
        if customer in self.deleted:
            return 200, json.dumps({"id": customer, "object": "customer", "deleted": True})
        if customer in self.customers:
            return 200, json.dumps({"id": customer, "object": "customer"})
        error = {"code": "resource_missing", "message": f"No such customer: '{customer}'"}
        return 404, json.dumps({"error": error})

    def receive(self, media_type, body):
        assert media_type == "application/x-www-form-urlencoded"
        form = dict(parse_qsl(body.decode(), strict_parsing=True))
        identifier, customer = form["identifier"], form["payload[stripe_customer_id]"]
        age = timedelta(seconds=self.now().timestamp() - int(form["timestamp"]))
        seen = self._identifiers.get(identifier)
        if seen and self.now() - seen < timedelta(hours=24):
            return _refusal(f"An event already exists with identifier {identifier}.")
        if not -timedelta(minutes=5) <= age <= timedelta(days=35):
            return _refusal("The timestamp must be within the past 35 calendar days.")
        if not form["payload[value]"].isdecimal() or len(identifier) > 100:
            return _refusal("The value must be a whole number, and the identifier short.")
        self._identifiers[identifier] = self.now()
        if customer in self.customers:
            self.totals[customer, form["event_name"]] += int(form["payload[value]"])
        else:
            self.rejected.append(identifier)
        return 200, json.dumps({"object": "billing.meter_event", "identifier": identifier})


class OpenMeter(Receiver):
    """With no removal of duplicates, so that a test sees every one."""

    path = "/api/v1/events"

    def __init__(self):
        super().__init__()
        self.events = []

    def receive(self, media_type, body):
        assert media_type == "application/cloudevents+json"
        from_structured_event(HTTPMessage({"content-type": media_type}, body))
        self.events.append(json.loads(body))
        return 204, ""


def _refusal(message):
    return 400, json.dumps({"error": {"type": "invalid_request_error", "message": message}})


@contextmanager
def listening(receiver):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            known = self.headers["Authorization"] == f"Bearer {KEY}"
            self.answer(*(receiver.look_up(self.path) if known else (401, "")))

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            with receiver.lock:
                receiver.requests += 1
                fault = receiver.faults.pop(0) if receiver.faults else None
                if self.path != receiver.path or self.headers["Authorization"] != f"Bearer {KEY}":
                    fault = 401
                if isinstance(fault, int):
                    status, text = fault, f"Not now, {self.headers['Authorization']}"
                else:
                    status, text = receiver.receive(self.headers["Content-Type"], body)
            if fault != HANG_UP:
                self.answer(status, text)

        def answer(self, status, text):
            self.send_response(status)
            if status == 429:
                self.send_header("Retry-After", "2")
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        receiver.url = f"http://127.0.0.1:{server.server_port}{receiver.path}"
        try:
            yield receiver
        finally:
            server.shutdown()
