import re

import pytest
import sqlalchemy as sa

from midwatch.model.access import Caller, Role
from midwatch.model.errors import Damaged, Forbidden, Invalid, NotFound
from midwatch.model.secrets.parse import define
from midwatch.records.audit import audit
from midwatch.records.secrets import secrets as table
from midwatch.service.secrets import inventory, secret_store
from midwatch.service.tenants import accounts, api_keys
from tests.workspaces.driver import WorkspaceDriver

VALUE = "hunter2-Zq3vT8mKd2Lx"
GITHUB = "ghp_Zq3vT8mKd2Lx9RbW7nYc4HsJ6pFg1AeU5oDi"


@pytest.mark.parametrize(
    ("name", "given", "kind", "hosts"),
    [
        ("GITHUB_TOKEN", {}, "plain", ("github.com", "api.github.com", "uploads.github.com")),
        ("OPENAI_API_KEY", {"hosts": ["https://LLM.test:8443/"]}, "plain", ("llm.test:8443",)),
        ("DB", {"value": "postgres://me:p%40ss@DB.test/app"}, "postgres", ("db.test:5432",)),
        ("MY_WEBHOOK", {"value": "https://hooks.test/abc"}, "url", ("hooks.test",)),
        ("S3", {"value": "id:secret", "kind": "aws"}, "aws", ("*.amazonaws.com",)),
    ],
)
def test_kind_and_hosts_follow_from_the_name_and_value(name, given, kind, hosts):
    secret = define(name, {"value": VALUE} | given)
    assert (secret.kind, secret.hosts) == (kind, hosts)


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        ("1KEY", {}, "not a valid variable name"),
        ("PATH", {}, "another name"),
        ("KEY", {"value": " "}, "empty"),
        ("KEY", {"value": VALUE + "\0"}, "not text"),
        ("KEY", {"value": VALUE * 5000}, "over 64KiB"),
        ("KEY", {"value": "sk-midwatchabcdefgh2345"}, "placeholders"),
        ("KEY", {"hosts": ["*"]}, "anywhere"),
        ("KEY", {"hosts": ["a.test/path"]}, "not a host name"),
        ("KEY", {"kind": "aws"}, "KEY_ID:SECRET"),
        ("KEY", {"kind": "url", "value": f"http://a.test/{VALUE}"}, "https://"),
        ("KEY", {"kind": "url", "value": f"https://me:{VALUE}@a.test/"}, "not in its path"),
        ("KEY", {"kind": "oauth", "value": "{" + VALUE}, "not valid JSON"),
        ("KEY", {"kind": "oauth", "value": f'{{"token": "{VALUE}"}}'}, "needs a refresh_token"),
        ("KEY", {"value": f"postgres://me:{VALUE}/x@db.test/app"}, "percent-encode"),
        ("KEY", {"kind": "hmac", "header": "X-A: b"}, "cannot carry"),
        ("KEY", {"kind": "hmac", "places": ["body"]}, "leave out --in"),
        ("KEY", {"kind": "hmac", "shared": True}, "cannot be shared"),
        ("KEY", {"header": "X-Sig"}, "--kind hmac"),
    ],
)
def test_a_wrong_secret_is_refused_without_showing_it(name, given, message):
    with pytest.raises(Invalid, match=message) as caught:
        define(name, {"value": VALUE} | given)
    assert VALUE not in str(caught.value)


def test_a_value_is_stored_sealed_and_never_shown(harness, ctx, operator, tenant):
    with pytest.raises(Invalid, match="add --host"):
        harness.set("KEY", VALUE)
    harness.set("KEY", "the-first-value", hosts=["a.test"], places=["body"])
    harness.set("KEY", VALUE)
    harness.set("OPENAI_API_KEY", VALUE, shared=True)

    page = secret_store.listed(ctx, operator, "acme", limit=1)
    assert [(s["name"], s["hosts"], s["places"]) for s in page["items"]] == [
        ("KEY", ["a.test"], ["body"])
    ]
    assert secret_store.listed(ctx, operator, "acme", page["next"])["items"][0]["shared"]
    assert not any(VALUE.encode() in f.read_bytes() for f in ctx.settings.home.rglob("*.db*"))
    with ctx.db.read() as tx:
        assert secret_store.missing(tx, tenant.id, ["NO", "KEY", "OPENAI_API_KEY"]) == ["NO"]
        assert list(tx.scalars(sa.select(audit.c.kind))).count("secret.set") == 3


def test_tenants_and_roles_are_kept_apart(harness, ctx, operator):
    other = accounts.create(ctx, operator, "other", "free")
    owner, developer = Caller("o", Role.OWNER, "other"), Caller("d", Role.DEVELOPER, "acme")
    harness.set("GITHUB_TOKEN", VALUE)
    harness.set("OPENAI_API_KEY", VALUE, shared=True)

    assert harness.job("GITHUB_TOKEN", tenant=other).env == {}
    for forbidden in (
        lambda: secret_store.put(ctx, developer, "-", "GH_TOKEN", {"value": VALUE}),
        lambda: secret_store.put(ctx, owner, "-", "GH_TOKEN", {"value": VALUE, "shared": True}),
        lambda: secret_store.remove(ctx, owner, "-", "OPENAI_API_KEY", shared=True),
        lambda: secret_store.listed(ctx, owner, "acme"),
    ):
        with pytest.raises(Forbidden):
            forbidden()
    with pytest.raises(NotFound, match="is a shared key"):
        secret_store.remove(ctx, owner, "-", "OPENAI_API_KEY")

    with ctx.db.write(other.id) as tx:
        tx.execute(sa.update(table).filter_by(name="GITHUB_TOKEN").values(owner=other.id))
    with pytest.raises(Damaged):
        harness.job("GITHUB_TOKEN", tenant=other)


ENV = f"""
PORT=3000
APP_URL=https://app.example.test/home
EMPTY_TOKEN=
APP_NAME=Сето Рубари
PATH=/opt/bin:$PATH
ALERTS=https://hooks.slack.com/services/T01/B02/abc
export GITHUB_TOKEN={GITHUB}
CRM_PASSWORD='pa$$ #word'
DATABASE_URL=postgres://app:{VALUE}@db.test/app
AWS_ACCESS_KEY_ID=AKIAQ3EGRT5ZK7MW2XYB
AWS_SECRET_ACCESS_KEY={VALUE}
bad-key={VALUE}
"""


def test_an_import_takes_the_secrets_and_leaves_the_settings(harness, ctx, operator):
    def load(**more):
        return secret_store.import_env(ctx, operator, "acme", {"name": ".env", "text": ENV, **more})

    with pytest.raises(Invalid, match=r"\.env, bad-key: "):
        load(only=["GITHUB_TOKEN", "bad-key"])
    assert secret_store.listed(ctx, operator, "acme")["items"] == []

    result = load()
    skipped = " ".join(s["name"] for s in result["skipped"])
    assert skipped == "PORT APP_URL EMPTY_TOKEN APP_NAME PATH bad-key"
    assert {s["name"]: (s["kind"], s["hosts"][:1]) for s in result["imported"]} == {
        "AWS_ACCESS_KEY_ID": ("aws", ["*.amazonaws.com"]),
        "ALERTS": ("url", ["hooks.slack.com"]),
        "GITHUB_TOKEN": ("plain", ["github.com"]),
        "CRM_PASSWORD": ("plain", []),
        "DATABASE_URL": ("postgres", ["db.test:5432"]),
    }
    hosts = {s["name"]: s["hosts"][0] for s in load(hosts=["crm.test"])["imported"]}
    assert (hosts["CRM_PASSWORD"], hosts["GITHUB_TOKEN"]) == ("crm.test", "github.com")
    job = harness.job("CRM_PASSWORD")
    job("https://crm.test", {"X-Key": job.env["CRM_PASSWORD"]})
    assert job.sent[0].headers["x-key"] == "pa$$ #word"


def test_the_inventory_names_what_a_task_could_use_and_read(harness, ctx, operator, tenant):
    files = {"app/.env": f"PORT=1\nAPI_KEY={VALUE}", "app/deploy.sh": f"t={GITHUB}"}
    files |= {"unseen/.env": f"API_KEY={VALUE}", "app/node_modules/a/test.js": GITHUB}
    WorkspaceDriver(ctx, tenant).push({path: text.encode() for path, text in files.items()})
    harness.set("GITHUB_TOKEN", VALUE)
    env = {"LOG_LEVEL": "information", "DB_PASSWORD": VALUE}
    harness.job("GITHUB_TOKEN", "UNSET", allow=["api.github.com"], read=["app/"], env=env)

    [task] = inventory.inventory(ctx, operator, "acme")["items"]

    assert [(s["name"], s["kind"], s["hosts"]) for s in task["secrets"]] == [
        ("GITHUB_TOKEN", "plain", ["api.github.com"]),
        ("UNSET", None, []),
    ]
    assert [tuple(raw.values()) for raw in task["raw"]] == [
        ("env", None, "DB_PASSWORD"),
        ("workspace", "app/.env", "API_KEY"),
        ("workspace", "app/deploy.sh", "a GitHub token"),
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_commands_import_a_file_as_windows_saves_it(owner, harness, tmp_path, encoding):
    text = f"GITHUB_TOKEN={GITHUB}\r\nPORT=3000\r\nCRM_PASSWORD='pa$$ #word'\r\n"
    (tmp_path / ".env").write_bytes(text.encode(encoding))
    assert "Left out PORT" in owner("secret", "import", ".env", "--host", "crm.test").stderr

    job = harness.job("GITHUB_TOKEN", "CRM_PASSWORD", allow=["crm.test"])
    job("https://crm.test", {"X-Key": job.env["CRM_PASSWORD"]})
    job("https://github.com", {"X-Key": job.env["GITHUB_TOKEN"]})
    assert [sent.headers["x-key"] for sent in job.sent] == ["pa$$ #word", GITHUB]
    assert re.search(r"CRM_PASSWORD .*crm.test", owner("secret", "inventory").stdout)


def test_only_an_operator_sets_a_shared_key(ctx, operator, owner):
    share = ("secret", "set", "OPENAI_API_KEY", "--shared")
    owner(*share, input=VALUE, code=1)
    key = api_keys.create(ctx, operator, None, Role.OPERATOR)["key"]
    owner(*share, input=VALUE, env={"MIDWATCH_API_KEY": key})
    assert [(s["name"], s["shared"]) for s in owner("secret", "ls", json=True)] == [
        ("OPENAI_API_KEY", True)
    ]


def test_apply_warns_of_a_secret_that_cannot_work(owner, tmp_path):
    owner("secret", "set", "KEY", "--host", "a.test", input=VALUE)
    task = "{command: 'true', secrets: [KEY], allow: ['tcp://a.test:587']}"
    (tmp_path / "midwatch.yaml").write_text(f"tasks:\n  digest: {task}\n")
    assert "set it again with --kind mail" in owner("apply").stderr
