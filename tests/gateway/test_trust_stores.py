"""Real clients that have a trust store of their own, or that refuse private addresses."""

from tests.support import wheels

PAGE = "<body><script>document.write('drawn ' + 6 * 7)</script>"
PYTHON_BROWSER = """
import os
from playwright.sync_api import sync_playwright

with sync_playwright() as playwright:
    page = playwright.chromium.launch().new_page()
    page.goto(os.environ["URL"] + "/python")
    print(page.inner_text("body"), page.screenshot()[1:4].decode())
"""
NODE_BROWSER = """
import {chromium} from "playwright";

const browser = await chromium.launch(), page = await browser.newPage();
await page.goto(process.env.URL + "/node");
console.log(await page.innerText("body"));
await browser.close();
"""
PYTHON_CLIENTS = """
import ipaddress, os, socket, ssl, sys, urllib.request
import certifi, stripe

url = os.environ["URL"]
assert certifi.__file__.startswith(sys.prefix)
pinned = ssl.create_default_context(cafile=certifi.where())
print(urllib.request.urlopen(url + "/certifi", context=pinned).status)
print(stripe.StripeClient("sk_test_1", base_addresses={"api": url}).v1.balance.retrieve().object)
print(ipaddress.ip_address(socket.gethostbyname(url.removeprefix("https://"))).is_global)
"""
JAVA_IMAGE = """FROM midwatch-base
RUN mkdir -p /usr/share/man/man1
RUN apt-get update && apt-get install --yes --no-install-recommends default-jre-headless
"""
JAVA_CLIENT = """
public class Fetch {
    public static void main(String[] arguments) throws Exception {
        java.net.URI.create(System.getenv("URL")).toURL().openStream().transferTo(System.out);
    }
}
"""


def test_chromium_and_playwright_open_a_page_in_the_browser_image(midwatch, upstreams):
    site = upstreams.host().serve(lambda request: (200, {"Content-Type": "text/html"}, PAGE))
    task = midwatch.task(
        image="browser",
        memory="1GiB",
        command="""
            chromium --headless --dump-dom "$URL/chromium" | grep -o 'drawn 42'
            python3 -c "$PYTHON_BROWSER"
            node --input-type=module -e "$NODE_BROWSER"
        """,
        env={"URL": site.url, "PYTHON_BROWSER": PYTHON_BROWSER, "NODE_BROWSER": NODE_BROWSER},
        allow=[site.name],
    )
    printed = midwatch("run", task, timeout=900).stdout
    assert printed.splitlines() == ["drawn 42", "drawn 42 PNG", "drawn 42"]


def test_certifi_and_stripe_trust_the_gateway_where_a_job_installs_them(midwatch, upstreams):
    api = upstreams.host().serve(lambda request: '{"object": "balance"}')
    links = upstreams.host().serve(wheels.links_page(wheels.fetch(wheels.STRIPE)))
    task = midwatch.task(
        command=f"""
            cd; uv venv --quiet
            uv pip install --quiet --no-index --find-links {links.url}/ stripe
            .venv/bin/python -c "$PYTHON_CLIENTS"
        """,
        env={"URL": api.url, "PYTHON_CLIENTS": PYTHON_CLIENTS},
        allow=[api.name, links.name],
    )
    assert midwatch("run", task).stdout.split() == ["200", "balance", "True"]
    assert [request.target for request in api.requests] == ["/certifi", "/v1/balance"]


def test_debians_java_trusts_the_gateway_in_an_operators_image(
    stack, midwatch, upstreams, tmp_path
):
    (tmp_path / "java").mkdir()
    (tmp_path / "java" / "Dockerfile").write_text(JAVA_IMAGE)
    stack.cli("image", "build", "java", tmp_path / "java", timeout=900)
    api = upstreams.host().serve(lambda request: "trusted")
    task = midwatch.task(
        image="java",
        command='cd; echo "$JAVA_CLIENT" > Fetch.java; java Fetch.java',
        env={"URL": api.url, "JAVA_CLIENT": JAVA_CLIENT},
        allow=[api.name],
    )
    assert midwatch("run", task).stdout.strip() == "trusted"


def test_a_client_whose_store_is_out_of_reach_is_told_what_to_trust(midwatch, upstreams):
    api = upstreams.host().serve()
    client = "ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_socket"
    connect = f"socket.create_connection(('{api.name}', 443)), server_hostname='{api.name}'"
    command = f'python3 -c "import socket, ssl; {client}({connect})"'
    record = midwatch("run", midwatch.task(command=command, allow=[api.name]), json=True, code=1)
    shown = midwatch("show", record["id"]).stdout
    assert "(client_tls)" in shown
    assert "/etc/ssl/certs/midwatch.pem" in shown
