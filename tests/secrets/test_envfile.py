import pytest

from midwatch.model.errors import Invalid
from midwatch.model.secrets.envfile import read_env, secret_part, secret_values
from midwatch.model.secrets.key_patterns import find_keys
from midwatch.model.secrets.parse import select_secrets

HEX = "9f86d081884c7d659a2feaa0c55ad015"
RANDOM = "Zq3vT8mKd2Lx9RbW7nYc4HsJ6pFg1AeU5oDi0Nt"


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("A=pa$$word${HOME}", "pa$$word${HOME}"),
        ('A="$HOME and `id`"', "$HOME and `id`"),
        ("export A = spaced  ", "spaced"),
        ("A=a#b # a comment", "a#b"),
        ("A='a # b' # a comment", "a # b"),
        ("A=YWJj==", "YWJj=="),
        ("A=007", "007"),
        (r"A=C:\new\table", r"C:\new\table"),
        (r'A="C:\new\table"', r"C:\new\table"),
        (r"A='two\\slashes'", r"two\\slashes"),
        (r'A="say \"hi\""', 'say "hi"'),
        ('A="one\ntwo"', "one\ntwo"),
        (r'A="-----BEGIN X-----\nabc"', "-----BEGIN X-----\nabc"),
        ("A=first\nA=last", "last"),
        ("A=", ""),
    ],
)
def test_a_value_is_kept_as_typed(line, value):
    assert read_env(f"# settings\n\n{line}\n", ".env") == {"A": value}


@pytest.mark.parametrize("line", ['A="hunter2', "A: hunter2", "hunter2", "A='hunter2'x"])
def test_a_broken_line_is_named_but_not_shown(line):
    with pytest.raises(Invalid, match=r"\.env, line 3") as caught:
        read_env(f"B=1\n\n{line}\n", ".env")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "value", "part"),
    [
        ("PORT", "3000", None),
        ("APP_NAME", "nightly-reporter", None),
        ("TOKEN_URL", "https://auth.example.com/token", None),
        ("SSH_KEY", "~/.ssh/id_ed25519", None),
        ("API_KEY", "your-key-here", None),
        ("MAX_TOKENS", "10000000", None),
        ("STRIPE_PUBLISHABLE_KEY", "pk_live_" + RANDOM, None),
        ("DB_PASSWORD", "correct horse", "correct horse"),
        ("API_KEY_WEATHER", HEX, HEX),
        ("DB_PASSWORD_RO", "Zx8kq2Lm9vTq", "Zx8kq2Lm9vTq"),
        ("FEED_URL", f"https://a.example/f?api_key={HEX}&n=1", HEX),
        ("DB_PASSWORD", "/Zx8kq2/lm9vtq1", "/Zx8kq2/lm9vtq1"),
        ("SECRET_KEY", "correct-horse", "correct-horse"),
        ("WEATHER_KEY", HEX, HEX),
        ("SORT_KEY", "created_at", None),
        ("PARTITION_KEY", "customer_id", None),
        ("CACHE_KEY", "reports:v2:lastRun", None),
        ("KMS_KEY_ID", HEX, None),
        ("TOKEN_LIFETIME", "86400000", None),
        ("PASSWORD_HASHER", "pbkdf2_sha256", None),
        ("FEED_URL", f"https://a.example/f?sort_key=created_at&id={HEX}", None),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/keys/app-3f9a8b7c6d5e.json", None),
        ("DB_PASSWORD", "/run/secrets/db", None),
        ("WHATEVER", "ghp_" + RANDOM, "ghp_" + RANDOM),
        ("DATABASE_URL", "postgres://app:s3cr3t-enough@db/app", "s3cr3t-enough"),
        ("DATABASE_URL", "postgres://postgres:postgres@db/app", None),
        ("DATABASE_URL", "postgres://midwatch:midwatch-2027@db/app", "midwatch-2027"),
        ("WEBHOOK_URL", "https://a.example/" + RANDOM, "https://a.example/" + RANDOM),
    ],
)
def test_secrets_are_told_from_settings(name, value, part):
    assert secret_part(name, value) == part


NO_SECRETS = """
DEFAULT_LANGUAGE=en_US
LC_ALL=de_DE.UTF-8
CACHE_PASSWORD=null
MAIL_PASSWORD=None
USE_TOKEN=false
CHANNEL_IDS=[]
ADMIN_IDS=[123456789012345678, 42]
ZONE=America/New_York
TIMEOUT=30s
OFFSET=-5
CRON="*/5 * * * *"
BROKERS=kafka1:9092,kafka2:9092
ORIGINS=https://a.example,https://b.example
MAIL_FROM="${APP_NAME}"
BRAND_COLOR="#1a2b3c"
CHARSET=UTF-8
SORT_KEY=created_at
SSH_KEY=~/.ssh/id_ed25519
API_KEY=your-key-here
"""
SECRETS = f"""
DB_PASSWORD=postgres
DB_PASSWORD_RO=Summer-Rain-24
ADMIN_PASS=nullable
WIFI_KEY=tulip
PIN=1234
WEATHER={HEX}
CRM={RANDOM[:16]}
PROXY=bob:tulip
CACHE=redis://tulip@cache.example
"""


def test_an_import_leaves_out_what_is_no_secret():
    chosen, _ = select_secrets(read_env(NO_SECRETS + SECRETS, ".env"), only=[])
    assert list(chosen) == list(read_env(SECRETS, ".env"))


def test_each_kind_of_protected_file_gives_its_secrets():
    key = f"-----BEGIN OPENSSH PRIVATE KEY-----\n{'A' * 70}\n{RANDOM * 2}\nAB==\n-----END "
    profiles = "[a]\naws_secret_access_key = first-one\n[b]\naws_secret_access_key = second-one\n"
    files = {
        b"app/.env": ("PORT=1\nnonsense here\nAPI_KEY=abcdefgh1\n", ["abcdefgh1"]),
        b".netrc": ("machine a login b password hunter2hunter2", ["hunter2hunter2"]),
        b".ssh/id_ed25519": (key, [RANDOM * 2]),
        b".ssh/config": ("Host a\n  IdentityFile ~/.ssh/id_ed25519\n", []),
        b".aws/credentials": (profiles, ["first-one", "second-one"]),
    }
    for path, (text, values) in files.items():
        assert list(secret_values(path, text.encode()).values()) == values


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_a_protected_file_that_is_not_utf_8_still_gives_its_secrets(encoding):
    content = "# café\nDB_PASSWORD=pässword-1\n".encode(encoding)
    assert secret_values(b".env", content) == {"DB_PASSWORD": "pässword-1"}


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_a_protected_file_without_a_byte_order_mark_still_gives_its_secrets(encoding):
    assert secret_values(b".env", f"API_KEY={HEX}\n".encode(encoding)) == {"API_KEY": HEX}


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (f'{{"a": "x\\nsk-proj-{RANDOM}"}}', ["an OpenAI key"]),
        (f"\xff sk-ant-api03-{RANDOM} ghp_{RANDOM}", ["an Anthropic key", "a GitHub token"]),
        ("sk-proj-midwatch" + "abcdefg234" * 4, []),
        (f"risk-{RANDOM}", []),
        ("AKIAIOSFODNN7EXAMPLE", []),
        ("sk-" + "x" * 48, []),
        ('if line == "-----BEGIN PRIVATE KEY-----":', []),
    ],
)
def test_well_known_keys_are_found(text, names):
    assert [name for name, _ in find_keys(text.encode("latin-1"))] == names
