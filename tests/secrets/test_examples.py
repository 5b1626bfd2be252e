"""Each example, in the real sandbox."""

import json

import psycopg

from tests.secrets import providers
from tests.secrets.real import apply_example, as_http, new_bucket, stored


def test_the_agent_reads_its_notes_and_updates_the_digest(midwatch, upstreams):
    def tool(name, **arguments):
        function = {"name": name, "arguments": json.dumps(arguments)}
        return {"tool_calls": [{"id": name, "type": "function", "function": function}]}

    def model(request):
        assert request.headers["Authorization"] == "Bearer sk-the-real-key"
        asked = json.loads(request.body)
        last = asked["messages"][-1]
        if last["role"] == "user":
            answer = tool("list_files")
        elif last["tool_call_id"] == "list_files":
            answer = tool("read_file", path=last["content"].split("\n")[-1])
        else:
            answer = {"content": f"# Digest\n{last['content']}"}
        return as_http(providers.chat(asked, answer))

    host, notes = upstreams.host().serve(model), midwatch.folder / "notes"
    notes.mkdir()
    (notes / "digest.md").write_text("# Last night's\n")
    (notes / "monday.md").write_text("Ship on Friday.\n")
    midwatch("files", "push", "-w", "notes", notes)
    midwatch.client.secrets.set("OPENAI_API_KEY", "sk-the-real-key", hosts=[host.name])
    apply_example(midwatch, "nightly-agent", "nightly-digest", {"api.openai.com": host.name})

    record = midwatch("run", "nightly-digest", json=True)

    digest = midwatch("files", "cat", "-w", "notes", "digest.md").stdout
    assert digest == "# Digest\nShip on Friday.\n"
    assert record["usage"]["input_tokens"] == 3 * providers.INPUT
    assert json.loads(host.requests[0].body)["messages"][0]["content"].startswith("Today is ")


def test_a_database_is_dumped_into_s3(midwatch, upstreams, postgres, minio):
    url = postgres.new_database()
    with psycopg.connect(url) as connection:
        connection.execute("CREATE TABLE orders AS SELECT 'one teapot' AS item")
    database, s3 = upstreams.host().forward(postgres.port, 5432), upstreams.host()
    client, bucket = new_bucket(minio, s3)
    inside = url.replace(f"{postgres.host}:{postgres.port}", database.name)
    midwatch("secret", "set", "DATABASE_URL", input=inside)
    key = f"{minio.s3_access_key}:{minio.s3_secret_key}"
    midwatch.client.secrets.set("BACKUP_KEY", key, kind="aws", hosts=[s3.name])
    places = {"db.example.com": database.name, "s3.eu-central-1.amazonaws.com": s3.name}
    apply_example(midwatch, "database-backup", "database-backup", places | {"acme-backups": bucket})

    name = midwatch("run", "database-backup").stdout.strip().rpartition("/")[2]

    # The host's pg_restore may be older than the image's pg_dump, and then cannot read its dump.
    midwatch.client.files.write("dump", stored(client, bucket, name))
    restored = midwatch("run", "--approve", "--", "pg_restore", "--file=-", "dump")
    assert "one teapot" in restored.stdout


def test_a_report_is_posted_to_a_webhook(midwatch, upstreams):
    slack, path = upstreams.host().serve(), "/services/T01/B02/Xy7secretpath"
    midwatch("secret", "set", "SLACK_WEBHOOK_URL", "--kind", "url", input=slack.url + path)
    folder = apply_example(
        midwatch, "webhook-report", "sales-report", {"hooks.slack.com": slack.name}
    )
    midwatch("files", "push", "-w", "sales", folder / "data")

    midwatch("run", "sales-report")

    [posted] = slack.requests
    assert posted.target == path
    assert json.loads(posted.body)["text"].splitlines()[1:] == [
        "Asia &amp; Pacific: $310.00 (1)",
        "Europe: $162.75 (2)",
        "Americas: $80.00 (1)",
    ]
