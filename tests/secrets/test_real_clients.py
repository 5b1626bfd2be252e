"""Unmodified clients in the real sandbox, against servers that check the real credential."""

import gzip
import hashlib
import hmac
import json
import secrets
import shutil
from base64 import b64encode
from contextlib import closing
from decimal import Decimal

import pytest

from tests.secrets import jwt_servers, providers
from tests.secrets.authorizer import Authorizer
from tests.secrets.mail_servers import PASSWORD, USER, mail_servers
from tests.secrets.real import UNPACK, as_http, new_bucket, packed, stored
from tests.support import eventually


@pytest.fixture(scope="module")
def python(stack, tmp_path_factory):
    """The version in the sandbox, which need not be the one that runs the tests."""
    with closing(stack.new_tenant(tmp_path_factory.mktemp("version"))) as cli:
        return cli("run", "--approve", "--", "python3", "-V").stdout.split()[1]


@pytest.fixture
def run_with(midwatch, python):
    """Run a script with these packages, and give the record and the JSON that it printed."""

    def run(packages, script, **keys):
        folder = midwatch.folder / "files"
        folder.mkdir()
        shutil.copy(packed(python, *packages), folder / "clients.tar.gz")
        (folder / "job.py").write_text(script)
        midwatch("files", "push", folder)
        task = midwatch.task(command=f"{UNPACK}; python3 job.py", **keys)
        printed = midwatch("run", task).stdout
        return midwatch("runs", json=True)[0], json.loads(printed)

    return run


def test_curl_sends_the_key_to_its_host_alone_and_never_sees_it(midwatch, upstreams):
    key, signing_key = "sk_live_" + secrets.token_hex(16), secrets.token_hex(16)

    def echo(request):
        packed_key = gzip.compress(f"key {key}\n".encode())
        pieces = (packed_key[at : at + 5] for at in range(0, len(packed_key), 5))
        return 200, {"X-Echo": key, "Content-Encoding": "gzip"}, pieces

    api, other, hook = (
        upstreams.host().serve(echo),
        upstreams.host().serve(),
        upstreams.host().serve(),
    )
    midwatch("secret", "set", "STRIPE_KEY", "--host", api.name, input=f"{key}\r\n")
    how = ["--kind", "hmac", "--header", "X-Hub-Signature", "--hash", "sha1", "--host", hook.name]
    midwatch("secret", "set", "HOOK_KEY", *how, input=signing_key)
    script = f"""
        echo $STRIPE_KEY
        curl -sS --compressed -u "$STRIPE_KEY:" -w '%header{{x-echo}}\\n' {api.url}
        curl -sS -u "$STRIPE_KEY:" -o /dev/null -w '%{{http_code}}\\n' {other.url}
        head -c 700000 /dev/zero >/tmp/body
        signature=$(openssl dgst -sha1 -hmac "$HOOK_KEY" -r /tmp/body | cut -d' ' -f1)
        curl -sS -H "X-Hub-Signature: sha1=$signature" --data-binary @/tmp/body {hook.url}
    """
    allow = [api.name, other.name, hook.name]
    task = midwatch.task(command=script, allow=allow, secrets=["STRIPE_KEY", "HOOK_KEY"])

    fake, *seen = midwatch("run", task).stdout.splitlines()

    assert fake.startswith("sk_live_midwatch")
    assert seen == [f"key {fake}", fake, "403", "ok"]
    assert (
        api.requests[0].headers["Authorization"]
        == "Basic " + b64encode(f"{key}:".encode()).decode()
    )
    assert other.requests == []
    signature = hmac.digest(signing_key.encode(), bytes(700_000), "sha1").hex()
    assert hook.requests[0].headers["X-Hub-Signature"] == f"sha1={signature}"
    audit_log = midwatch("audit", "--json").stdout
    assert "secret_host" in audit_log
    assert key not in audit_log


def test_a_live_job_follows_a_replacement_and_a_removal(midwatch, upstreams):
    api = upstreams.host().serve()
    midwatch.client.secrets.set("KEY", "first-value", hosts=[api.name])
    loop = f'while curl -sS --fail-with-body -H "X-Key: $KEY" {api.url}; do sleep 0.05; done'
    task = midwatch.task(command=loop, allow=[api.name], secrets=["KEY"])

    with midwatch.start("run", task) as run:
        eventually(lambda: api.requests)
        midwatch("secret", "set", "KEY", input="second-value")
        replaced = len(api.requests) + 1  # One may have been on its way.
        eventually(lambda: len(api.requests) > replaced)
        midwatch("secret", "rm", "KEY")
        removed = len(api.requests) + 1
        printed, _ = run.communicate()

    assert {request.headers["X-Key"] for request in api.requests[replaced:]} == {"second-value"}
    assert len(api.requests) <= removed
    assert "KEY was removed" in printed
    assert midwatch("secret", "ls", json=True) == []


BOTO = """
import boto3, hashlib, json, os, urllib.request
from botocore.config import Config
s3, bucket = boto3.client("s3"), os.environ["BUCKET"]
with open("/tmp/big", "wb") as file:
    file.write(big := os.urandom(9 * 2**20))
small = {"Bucket": bucket, "Key": "a folder/é+small.txt"}
s3.put_object(**small, Body=b"small")
s3.upload_file("/tmp/big", bucket, "big")
s3.download_file(bucket, "big", "/tmp/back")
linker = boto3.client("s3", config=Config(signature_version="s3v4"))
link = linker.generate_presigned_url("get_object", small)
print(json.dumps({
    "keys": [found["Key"] for found in s3.list_objects_v2(Bucket=bucket)["Contents"]],
    "small": s3.get_object(**small)["Body"].read().decode(),
    "linked": urllib.request.urlopen(link).read().decode(),
    "hashes": [hashlib.sha256(data).hexdigest() for data in (big, open("/tmp/back", "rb").read())],
    "environment": dict(os.environ),
}))
"""


def test_boto3_lists_uploads_and_downloads(midwatch, upstreams, minio, run_with):
    host = upstreams.host()
    client, bucket = new_bucket(minio, host)
    key = f"{minio.s3_access_key}:{minio.s3_secret_key}"
    midwatch("secret", "set", "S3", "--kind", "aws", "--host", host.name, input=key)
    env = {"AWS_ENDPOINT_URL": host.url, "AWS_DEFAULT_REGION": "us-east-1", "BUCKET": bucket}

    _, seen = run_with(["boto3==1.45.8"], BOTO, allow=[host.name], secrets=["S3"], env=env)

    assert seen["keys"] == ["a folder/é+small.txt", "big"]
    assert seen["small"] == seen["linked"] == "small"
    assert seen["hashes"] == [hashlib.sha256(stored(client, bucket, "big")).hexdigest()] * 2
    assert client.stat_object(bucket, "big").etag.endswith("-2")  # It came in two parts.
    assert not any(part in json.dumps(seen) for part in key.split(":"))


MODELS = """
import anthropic, json, openai, replicate
hi, said = [{"role": "user", "content": "Hi"}], []
gpt, mini = openai.OpenAI(), {"model": "gpt-4o-mini"}
said.append(gpt.chat.completions.create(**mini, messages=hi).choices[0].message.content)
chunks = gpt.chat.completions.create(**mini, messages=hi, stream=True)
said.append("".join(chunk.choices[0].delta.content for chunk in chunks))
said.append(list(gpt.responses.create(**mini, input="Hi", stream=True))[-1].response.output_text)
with gpt.chat.completions.create(**mini, messages=hi, stream=True) as abandoned:
    next(abandoned)
claude, sonnet = anthropic.Anthropic(), {"model": "claude-sonnet-4-5", "max_tokens": 9}
said.append(claude.messages.create(**sonnet, messages=hi).content[0].text)
with claude.messages.stream(**sonnet, messages=hi) as stream:
    said.append(stream.get_final_text())
said.append(replicate.run("acme/painter", input={"prompt": "Hi"}))
try:
    gpt.chat.completions.create(**mini, messages=hi)
except openai.APIStatusError as error:
    print(json.dumps({"said": said, "status": error.status_code, "message": error.message}))
"""


def test_the_providers_own_sdks_work_and_are_metered(midwatch, upstreams, run_with):
    keys = {
        n: secrets.token_hex(20)
        for n in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "REPLICATE_API_TOKEN")
    }

    def provider(request):
        name = {"/v1/messages": "ANTHROPIC_API_KEY"}.get(request.target, "OPENAI_API_KEY")
        name = "REPLICATE_API_TOKEN" if "predictions" in request.target else name
        given = request.headers["X-Api-Key"] or request.headers["Authorization"].split()[1]
        if given != keys[name]:
            return as_http({"error": "wrong key"}, 401)
        return as_http(providers.answer(request.target, request.body))

    host = upstreams.host().serve(provider)
    for name, key in keys.items():
        midwatch.client.secrets.set(name, key, hosts=[host.name])
    env = {"OPENAI_BASE_URL": f"{host.url}/v1", "ANTHROPIC_BASE_URL": host.url}
    env["REPLICATE_BASE_URL"] = host.url
    packages = ["openai==3.76.1", "anthropic==2.25.0", "replicate==1.0.7"]

    record, seen = run_with(
        packages, MODELS, allow=[host.name], secrets=[*keys], env=env, budget=0.012
    )

    assert (seen["said"], seen["status"]) == (["Hello"] * 6, 402)
    assert "its budget is $0.012" in seen["message"]
    usage = record["usage"]
    assert usage["input_tokens"] == 6 * providers.INPUT
    assert usage["output_tokens"] == 6 * providers.OUTPUT
    four_minis, two_sonnets, one_prediction = map(Decimal, ("0.00108", "0.00921", "0.00375"))
    assert Decimal(usage["model_cost_usd"]) == four_minis + two_sonnets + one_prediction
    assert any("acme/painter" in warning for warning in record["warnings"])


GOOGLE_AND_SLACK = """
import json, os
from google.auth.transport.requests import AuthorizedSession
from google.oauth2.credentials import Credentials
from slack_sdk.webhook import WebhookClient
grant, mail = json.loads(os.environ["MAIL"]), []
for _ in range(2):
    credentials = Credentials(None, **grant)
    mail.append(AuthorizedSession(credentials).get(os.environ["INBOX"]).json())
posted = WebhookClient(os.environ["HOOK"]).send(text="Three new mails").body
held = [credentials.token, credentials.refresh_token, credentials.id_token, dict(os.environ)]
print(json.dumps({"mail": mail, "posted": posted, "held": held}))
"""


def test_google_auth_refreshes_and_slacks_sdk_posts(midwatch, upstreams, run_with):
    server, path = Authorizer(), "/services/T01/B02/real-path"

    def answer(request):
        status, document = server.answer(
            request.target, request.headers["Authorization"], request.body
        )
        return as_http(document, status)

    auth, mail = upstreams.host().serve(answer), upstreams.host().serve(answer)
    slack = upstreams.host().serve(lambda request: "ok" if request.target == path else "no")
    grant = json.dumps(server.grant(f"{auth.url}/token"), indent=2)
    midwatch("secret", "set", "MAIL", "--kind", "oauth", "--host", mail.name, input=grant)
    midwatch("secret", "set", "HOOK", "--kind", "url", input=slack.url + path)

    _, seen = run_with(
        ["google-auth==2.63.7", "requests==2.34.2", "slack-sdk==3.53.0"],
        GOOGLE_AND_SLACK,
        allow=[auth.name, mail.name, slack.name],
        secrets=["MAIL", "HOOK"],
        env={"INBOX": f"{mail.url}/inbox"},
    )

    assert ([inbox["mail"] for inbox in seen["mail"]], seen["posted"]) == ([3, 3], "ok")
    assert server.round == 2
    assert "real-" not in json.dumps(seen)


SIGNERS = """
import json, os
from github import Auth, GithubIntegration
from google.auth.transport.requests import AuthorizedSession
from google.oauth2.service_account import Credentials
account, seen = json.loads(os.environ["ACCOUNT"]), []
scoped = Credentials.from_service_account_info(account, scopes=["https://scopes.test/read"])
unscoped = Credentials.from_service_account_info(account).with_always_use_jwt_access(True)
for credentials in (scoped, scoped.with_always_use_jwt_access(True), unscoped):
    seen.append(AuthorizedSession(credentials).get(os.environ["SHEETS"]).json())
app = GithubIntegration(
    auth=Auth.AppAuth(os.environ["APP_ID"], os.environ["APP_KEY"]), base_url=os.environ["GITHUB"]
)
installation = app.get_repo_installation("acme", "app")
repo = app.get_github_for_installation(installation.id).get_repo("acme/app")
held = [scoped.token, installation.app_slug, repo.description, dict(os.environ)]
print(json.dumps({"google": seen, "repo": repo.full_name, "held": held}))
"""


def test_google_auth_and_pygithub_sign_with_a_dummy_key(midwatch, upstreams, run_with):
    def serving(server):
        def answer(request):
            status, document = server(
                request.target, request.headers["Authorization"], request.body
            )
            return as_http(document, status)

        return upstreams.host().serve(answer)

    google, github = serving(jwt_servers.google), serving(jwt_servers.github)
    midwatch("secret", "set", "ACCOUNT", input=jwt_servers.account_file(f"{google.url}/token"))
    limits = ["--host", github.name, "--issuer", jwt_servers.APP_ID]
    midwatch("secret", "set", "APP_KEY", *limits, input=jwt_servers.private_key())

    record, seen = run_with(
        ["google-auth==2.63.7", "requests==2.34.2", "pygithub==2.11.0"],
        SIGNERS,
        allow=[google.name, github.name],
        secrets=["ACCOUNT", "APP_KEY"],
        env={"SHEETS": f"{google.url}/sheet", "GITHUB": github.url, "APP_ID": jwt_servers.APP_ID},
    )

    assert [reply["by"] for reply in seen["google"]] == ["token", "jwt", "jwt"]
    assert seen["repo"] == "acme/app"
    visible = json.dumps([seen, record]) + midwatch("audit", "--json").stdout
    bearers = [r.headers["Authorization"] for r in google.requests + github.requests]
    for real in (*filter(None, bearers), jwt_servers.private_key().splitlines()[-3]):
        assert real[-20:] not in visible


MAIL = r"""
import imaplib, json, os, smtplib, ssl, subprocess
host, user, password = (os.environ[name] for name in ("HOST", "LOGIN", "SMTP_PASSWORD"))
tls, text = ssl.create_default_context(), f"Subject: Digest\r\n\r\n{password}\r\n"
plain = smtplib.SMTP(host, 587)
plain.starttls(context=tls)
for smtp in (plain, smtplib.SMTP_SSL(host, 465, context=tls)):
    smtp.login(user, password)
    smtp.sendmail(user, [user], text)
    smtp.quit()
plain = imaplib.IMAP4(host, 143)
plain.starttls(tls)
for imap in (plain, imaplib.IMAP4_SSL(host, 993, ssl_context=tls)):
    imap.login(user, password)
    imap.append("INBOX", None, None, text.encode())
    imap.logout()
def curl(url, *options):
    command = ["curl", "-sS", "--ssl-reqd", "-u", f"{user}:{password}", url, *options]
    return subprocess.run(command, input=text.encode(), stdout=subprocess.PIPE, check=True).stdout
for url in (f"smtp://{host}:587", f"smtps://{host}"):
    curl(url, "--mail-from", user, "--mail-rcpt", user, "-T", "-")
read = [curl(f"imap://{host}/INBOX;MAILINDEX=1"), curl(f"imaps://{host}/INBOX;MAILINDEX=2")]
try:
    smtplib.SMTP_SSL(host, 465, context=tls).login("bob", password)
except smtplib.SMTPAuthenticationError as error:
    print(json.dumps({"sent": text, "read": [r.decode() for r in read], "refused": str(error)}))
"""


def test_smtplib_imaplib_and_curl_log_in_on_all_four_ports(midwatch, upstreams, tmp_path):
    host = upstreams.mail
    midwatch("secret", "set", "SMTP_PASSWORD", "--host", host.name, input=PASSWORD)
    task = midwatch.task(
        command=["python3", "-c", MAIL],
        allow=[f"tcp://{host.name}:{port}" for port in host.sockets],
        secrets=["SMTP_PASSWORD"],
        env={"HOST": host.name, "LOGIN": USER},
    )

    with mail_servers(host, tmp_path) as delivered:
        seen = json.loads(midwatch("run", task).stdout)

    # The job put its placeholder into each message, and a placeholder it stayed.
    assert "midwatch" in seen["sent"]
    assert delivered + seen["read"] == [seen["sent"]] * 6
    assert "refused the login (535)" in seen["refused"]
    audit_log = midwatch("audit", "--json").stdout
    assert "SMTP_PASSWORD" in audit_log
    assert "real " not in audit_log
    assert midwatch("runs", json=True)[0]["warnings"] == []
