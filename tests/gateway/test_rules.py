"""What a policy decides, with no I/O."""

import pytest

from midwatch.model.errors import Invalid
from midwatch.model.network.addresses import is_public, mapped_hosts
from midwatch.model.network.hostnames import DEFAULT_PORTS, Destination, normal_host, split_port
from midwatch.model.network.policy import Policy, check_task
from midwatch.model.network.rules import Call
from midwatch.model.network.traffic import is_dns, is_install
from midwatch.model.network.urlpaths import read_path
from midwatch.model.task import TaskSpec
from midwatch.settings import MappedHost


def call(text):
    methods, _, url = text.rpartition(" ")
    scheme, _, rest = url.partition("://")
    authority, _, path = rest.partition("/")
    host, port = split_port(authority)
    destination = Destination(scheme, normal_host(host), port or DEFAULT_PORTS[scheme])
    if scheme == "tcp":
        return Call(destination)
    return Call(
        destination, frozenset((methods or "GET").split(",")), read_path(f"/{path}".encode())
    )


def policy(**keys):
    return Policy.of(TaskSpec(command="true", **keys))


def test_nothing_is_allowed_by_default():
    assert policy().decide(call("https://a.test/")) == ("deny", "not_allowed", None)


@pytest.mark.parametrize(
    ("rule", "allowed", "denied"),
    [
        (
            "a.test",
            ["https://a.test/x", "POST https://A.Test./"],
            ["http://a.test/", "https://a.test:8443/", "tcp://a.test:443", "https://b.a.test/"],
        ),
        (
            "*.example.test",
            ["https://a.example.test/", "https://A.B.Example.Test./"],
            ["https://example.test/", "https://badexample.test/", "https://a.example.test.b.test/"],
        ),
        (
            "*",
            ["https://a.test/", "http://b.test/"],
            ["https://a.test:8443/", "http://a.test:443/", "tcp://a.test:22"],
        ),
        (
            "http://a.test:8080",
            ["http://a.test:8080/x"],
            ["https://a.test:8080/", "http://a.test/"],
        ),
        ("a.test:8443", ["https://a.test:8443/"], ["https://a.test/"]),
        ("tcp://db.test:5432", ["tcp://db.test:5432"], ["tcp://db.test:5433", "https://db.test/"]),
        ("wss://a.test/live", ["https://a.test/live"], ["https://a.test/"]),
        ("Bücher.test", ["https://xn--bcher-kva.test/"], ["https://bucher.test/"]),
        (
            "GET https://a.test/repos/acme/**",
            ["https://a.test/repos/acme", "HEAD https://a.test/repos/%61cme/a/b/"],
            [
                "POST https://a.test/repos/acme/a",
                "GET,DELETE https://a.test/repos/acme/a",
                "https://a.test/repos/acme-evil",
                "https://a.test/repos/ACME/a",
            ],
        ),
        (
            "post, put a.test/v1/*/items",
            ["PUT https://a.test/v1/7/items"],
            ["PUT https://a.test/v1/7/8/items", "PUT https://a.test/v1/7%2F8/items"],
        ),
        ("a.test/p/a%2Fb/**", ["https://a.test/p/a%2fb/c"], ["https://a.test/p/a/b/c"]),
        ("a.test/über/*.json", ["https://a.test/%C3%BCber/a.json"], ["https://a.test/über/axjson"]),
    ],
)
def test_an_allow_rule_covers_what_it_names_and_no_more(rule, allowed, denied):
    decide = policy(allow=[rule]).decide
    assert {text: decide(call(text)).action for text in allowed + denied} == (
        dict.fromkeys(allowed, "allow") | dict.fromkeys(denied, "deny")
    )


@pytest.mark.parametrize(
    "path",
    [
        "/allowed/../admin",
        "/allowed/%2e%2E/admin",
        "/allowed/..%2fadmin",
        "/allowed/..\\admin",
        "/allowed/..;/admin",
        "/allowed/%252e%252e/admin",
        "/allowed//../admin",
        "/allowed/a%2fb/../../admin",
        "/admin/../allowed/a",
        "/admin%00/allowed",
        "//admin",
        "/./admin/",
        "/admin;a=b/users",
        "/%41DMIN",
    ],
)
def test_no_spelling_of_a_path_escapes_a_rule(path):
    request = call(f"https://a.test{path}")
    assert policy(allow=["a.test/allowed/**"]).decide(request).action == "deny"
    assert policy(allow=["a.test"], deny=["a.test/admin/**"]).decide(request).reason == "denied"
    assert policy(allow=["a.test"]).decide(request).action == "allow"


def test_deny_wins_and_no_other_scheme_gets_around_it():
    rules = policy(
        allow=["*", "tcp://a.test:443", "tcp://b.test:22"],
        ask=["a.test"],
        deny=["DELETE https://a.test/**", "b.test"],
    )
    for text in ("DELETE http://a.test/x", "POST,DELETE https://a.test/", "tcp://a.test:443"):
        assert rules.decide(call(text)) == ("deny", "denied", "DELETE https://a.test/**")
    assert rules.decide(call("tcp://b.test:22")).reason == "denied"
    assert rules.decide(call("https://a.test/")).action == "ask"


def test_ask_opens_only_what_it_names():
    rules = policy(ask=["DELETE a.test/x"])
    assert rules.decide(call("DELETE https://a.test/x")).action == "ask"
    assert rules.decide(call("DELETE https://a.test:8443/x")).action == "deny"
    assert rules.decide(call("GET https://a.test/x")).action == "deny"


def test_narrowing_and_restricting_never_widen():
    rules = policy(allow=["a.test", "b.test"], narrow=[{"host": "a.test", "allow": ["*"]}])
    assert rules.decide(call("https://c.test/"), narrowed=[0]).reason == "not_allowed"
    assert rules.restricted(["b.test"]).decide(call("https://b.test/")).reason == "restricted"


@pytest.mark.parametrize(
    ("allow", "text", "line"),
    [
        ([], "https://a.test/x", "a.test"),
        ([], "http://a.test/x", "http://a.test"),
        ([], "https://a.test:80/x", "https://a.test:80"),
        ([], "tcp://a.test:22", "tcp://a.test:22"),
        (["GET a.test/v1/**"], "POST https://a.test/a%20b/%3F", "POST https://a.test/a%20b/%3F"),
    ],
)
def test_the_suggested_line_permits_the_request(allow, text, line):
    assert policy(allow=allow).suggest_rule(call(text)) == line
    assert policy(allow=[line]).decide(call(text)).action == "allow"


def test_patterns_match_in_linear_time():
    """A backtracking engine would not finish either of these within the test's timeout."""
    rules = policy(allow=["a.test/" + "*a" * 20 + "b"], deny=[{"request": "*", "body": "(a+)+$"}])
    assert rules.decide(call("https://a.test/" + "a" * 20_000)).action == "deny"
    assert rules.deny[0].body.search(b"a" * 100_000 + b"!") is None


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"allow": [""]}, "cannot be read"),
        ({"allow": ["https://me:pw@a.test"]}, "cannot be read"),
        ({"allow": ["a.test b.test"]}, "cannot be read"),
        ({"allow": ["ftp://a.test"]}, "unknown scheme"),
        ({"allow": ["tcp://a.test"]}, "a host and a port"),
        ({"allow": ["a.test:70000"]}, "port from 1 to 65535"),
        ({"allow": ["api.*.test"]}, "first label"),
        ({"allow": ["*example.test"]}, "first label"),
        ({"allow": ["FETCH a.test"]}, "unknown method FETCH"),
        ({"allow": ["a.test/x?y=1"]}, "query"),
        ({"allow": ["a.test/x/../y"]}, "is ambiguous"),
        ({"allow": ["192.0.2.7"]}, "MIDWATCH_EGRESS_HOSTS"),
        ({"allow": ["0x7f.1"]}, "not a host name"),
        ({"deny": [{"request": "a.test", "body": "(?=x)"}]}, "RE2"),
        ({"narrow": [{"allow": []}]}, "either `secret` or `host`"),
        ({"narrow": [{"secret": "KEY"}]}, "add it to `secrets`"),
        ({"leak_check": {"skip": ["a.test/backups"]}}, "whole hosts"),
    ],
)
def test_an_invalid_rule_is_refused_with_a_fix(keys, message):
    with pytest.raises(Invalid, match=message):
        check_task(TaskSpec(command="true", **keys))


def test_only_addresses_on_the_internet_are_public():
    public = ["8.8.8.8", "2606:4700::1111", "::ffff:8.8.8.8", "64:ff9b::808:808"]
    others = [
        *("0.0.0.0", "127.0.0.1", "10.1.2.3", "172.16.0.1", "192.168.1.1", "100.64.0.1"),
        *("169.254.169.254", "168.63.129.16", "192.0.0.192", "198.18.0.1", "224.0.0.1"),
        *("255.255.255.255", "::", "::1", "fe80::1%eth0", "fd00:ec2::254", "fec0::1", "ff02::1"),
        *(
            "::ffff:127.0.0.1",
            "::127.0.0.1",
            "64:ff9b::a00:1",
            "2002:7f00:1::",
            "2001::1",
            "a.test",
        ),
    ]
    assert list(filter(is_public, public + others)) == public


def test_a_mapped_host_can_be_for_some_tenants_only():
    table = {"A.test:443": "10.0.0.1:8443", "b.test:1": MappedHost(to="[::1]:2", tenants=["acme"])}
    assert mapped_hosts(table, "zed") == {("a.test", 443): ("10.0.0.1", 8443)}
    assert mapped_hosts(table, "acme")["b.test", 1] == ("::1", 2)
    with pytest.raises(Invalid, match="a host and a port"):
        mapped_hosts({"a.test": "10.0.0.1:1"}, "acme")


@pytest.mark.parametrize(
    ("url", "query", "fields", "expected"),
    [
        ("https://a.test/dns-query", b"", {}, True),
        ("https://a.test/DNS%2Dquery/me", b"", {}, True),
        ("https://a.test/q", b"dns=q80BAAABAAAAAAAAA3d3dwdleGFtcGxlA2NvbQAAAQAB", {}, True),
        ("https://a.test/q", b"", {b"content-type": b"Application/DNS-Message"}, True),
        ("https://a.test/q", b"name=a", {b"accept": b"application/dns-json"}, True),
        ("https://a.test/resolve", b"name=a.test&type=TXT", {}, True),
        ("https://dns.google/", b"", {}, True),
        ("https://a.test/zones/7/dns_records", b"name=a.test&type=A&dns=on", {}, False),
        ("https://a.test/org/model/resolve/main/config.json", b"", {}, False),
    ],
)
def test_dns_over_https_is_recognised_on_any_host(url, query, fields, expected):
    assert is_dns(call(url), query, fields) is expected


@pytest.mark.parametrize(
    ("text", "fields", "expected"),
    [
        ("https://a.test/simple/left-pad/", {}, True),
        ("https://a.test/f/left_pad-1.0-py3-none-any.whl", {}, True),
        ("https://a.test/left-pad/-/left-pad-1.0.0.tgz", {}, True),
        ("http://a.test/pool/main/j/jq_1.6_amd64%2Edeb", {}, True),
        ("https://a.test/left-pad", {b"user-agent": b"npm/10.2.4 node/v20"}, True),
        ("https://a.test/api/v3/simple/price", {}, False),
        ("https://a.test/backups/monday.tar.gz", {b"user-agent": b"curl/8"}, False),
        ("PUT https://a.test/f/left_pad-1.0-py3-none-any.whl", {}, False),
    ],
)
def test_a_package_download_is_recognised_on_any_host(text, fields, expected):
    assert is_install(call(text), fields) is expected
