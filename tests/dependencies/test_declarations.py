"""Reading what a task declares, and what a review says of it."""

import json

import pytest

from midwatch.model.dependencies import failures
from midwatch.model.dependencies.declaration import declare, hints
from midwatch.model.dependencies.network import InstallerPolicy, destinations_in
from midwatch.model.errors import Invalid
from midwatch.model.network.hostnames import Destination
from midwatch.model.network.rules import Call
from midwatch.model.network.urlpaths import read_path
from midwatch.model.review import comparison
from midwatch.model.skill import SkillFile
from midwatch.model.task import TaskSpec
from midwatch.model.taskfile.parse import parse_task_file

SCRIPT = '# /// script\n# dependencies = [\n#   "rich==14.0",\n# ]\n# ///\nprint("code")\n'
PROJECT = '[project]\nname = "job"\nversion = "1"\ndependencies = ["Rich>=13"]\n'
LOCK = 'version = 1\n[[package]]\nname = "rich"\nversion = "14.0"\n'
PACKAGE = '{\n  "scripts": {"prepare": "husky"},\n  "dependencies": {"cheerio": "^1"}\n}\n'
SAMPLES = {
    "requirements": (
        {"python": "requirements.txt"},
        {"requirements.txt": "-r a/b.txt\nrich==14 \\\n  --hash=sha256:1\n", "a/b.txt": "six\n"},
    ),
    "project": ({"python": "pyproject.toml"}, {"pyproject.toml": PROJECT, "uv.lock": LOCK}),
    "script": ({"python": "job.py"}, {"job.py": SCRIPT}),
    "package": ({"node": "package.json"}, {"package.json": PACKAGE, "package-lock.json": "{}\n"}),
}
EDITORS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "Windows": lambda text: text.replace("\n", "\r\n").encode(),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "old Mac": lambda text: text.replace("\n", "\r").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "trailing blanks": lambda text: text.replace("\n", " \t\n").encode() + b"\n\n",
    "web page": lambda text: text.replace(" ", "\N{NO-BREAK SPACE}").encode(),
}


def contents(dependencies, files=(), save=str.encode, **keys):
    skill = [
        SkillFile(path, data if isinstance(data, bytes) else save(data))
        for path, data in dict(files).items()
    ]
    return comparison.Contents(TaskSpec(command="true", dependencies=dependencies, **keys), skill)


def declared(*arguments, **keys):
    found = contents(*arguments, **keys)
    return declare(found.spec, found.skill)


@pytest.mark.parametrize("editor", EDITORS)
@pytest.mark.parametrize("sample", SAMPLES)
def test_a_file_reads_alike_however_it_was_saved(sample, editor):
    clean, saved = declared(*SAMPLES[sample]), declared(*SAMPLES[sample], EDITORS[editor])
    assert (saved.files(), saved.key) == (clean.files(), clean.key)


def test_the_installer_gets_the_declaration_and_none_of_the_code():
    files = {
        "deps/requirements.txt": b"# f\xfcr uns\n-r ..\\base.txt\n-c pins.txt\n./six-1-py3.whl\n",
        "base.txt": "-r deps/requirements.txt\nrich\n",
        "deps/pins.txt": "rich==14.0\n",
        "deps/six-1-py3.whl": b"PK",
        "package.json": PACKAGE,
        "job.py": SCRIPT,
    }
    found = declared({"python": "./deps/requirements.txt", "node": "package.json"}, files)
    assert {file.path: file.data for file in found.files()} == {
        "python/deps/requirements.txt": b"\n-r ../base.txt\n-c pins.txt\n./six-1-py3.whl\n",
        "python/base.txt": b"-r deps/requirements.txt\nrich\n",
        "python/deps/pins.txt": b"rich==14.0\n",
        "python/deps/six-1-py3.whl": b"PK",
        "node/package.json": b'{"dependencies": {"cheerio": "^1"}}',
    }
    [script] = declared({"python": "job.py"}, files).files()
    assert script.data.decode() == SCRIPT.removesuffix('print("code")\n')


def test_the_key_follows_the_packages_and_the_image_but_not_code_or_comments():
    def key(text="rich\n", code="", **keys):
        return declared({"python": "r.txt"}, {"r.txt": text, "job.py": code}, **keys).key

    assert key() == key("# Colours.\n\nrich  # For tables.\n", "print()", timeout="1h")
    assert len({key(), key("rich==14\n"), key(image="browser")}) == 3


def test_only_the_packages_of_a_pyproject_decide_its_key():
    def key(text):
        return declared({"python": "pyproject.toml"}, {"pyproject.toml": text}).key

    edited = PROJECT.replace('"1"', '"2"  # Released today.') + "[tool.ruff]\nline-length = 80\n"
    assert key(edited) == key(PROJECT)
    assert key(PROJECT) != key(f"{PROJECT}[tool.uv]\nexclude-newer = 2026-01-01\n")


def test_an_installer_gets_only_the_secrets_that_the_declaration_names():
    text = "-i https://me:${INDEX_TOKEN}@index.test/simple\nrich\n# ${OTHER}\n${UNDECLARED}\n"
    keys = {"python": "r.txt", "secret": "LOGIN"}
    found = declared(keys, {"r.txt": text}, secrets=["INDEX_TOKEN", "OTHER"])
    assert found.secrets == ("INDEX_TOKEN", "LOGIN")


@pytest.mark.parametrize(
    ("keys", "files", "message"),
    [
        ({"python": "requirement.txt"}, {"requirements.txt": ""}, "did you mean requirements.txt"),
        ({"python": "reprot.py"}, {}, "not a file of the skill; give the task a `skill`"),
        ({"python": ["r.txt", "rich"]}, {"r.txt": ""}, "among packages"),
        ({"python": ["pandas>=2", "<3"]}, {}, "whole requirement in quotes"),
        ({"python": "r.txt"}, {"r.txt": "-r ../../etc/passwd"}, "not a file of the skill"),
        ({"python": "r.txt"}, {"r.txt": "rich\n-e .\n"}, r"r.txt, line 2: \. is a local folder"),
        ({"python": "r.txt"}, {"r.txt": "lib @ file:///home/me/lib"}, "is a local folder"),
        ({"python": "r.txt"}, {"r.txt": b"caf\xe9\n"}, "line 1: this is not UTF-8"),
        ({"python": "job.py"}, {"job.py": "import rich"}, "has no block"),
        ({"python": "pyproject.toml"}, {"pyproject.toml": "[tool.poetry]"}, "poetry export"),
        ({"python": "pyproject.toml"}, {"pyproject.toml": "[project"}, "not valid TOML"),
        ({"python": "pyproject.toml"}, {"pyproject.toml": PROJECT, "uv.lock": ""}, "lacks rich"),
        ({"node": "package.json"}, {"package.json": "{,}"}, "not valid JSON"),
        ({"node": "package.json"}, {"package.json": '{"dependencies": []}'}, "must map names"),
        ({"node": "package.json"}, {"package.json": '{"workspaces": []}'}, "local folder"),
        ({"node": ["../lib"]}, {}, "local folder"),
        ({"node": ["--global"]}, {}, "list only packages"),
    ],
)
def test_a_declaration_that_cannot_work_is_refused_with_its_cause(keys, files, message):
    with pytest.raises(Invalid, match=message):
        declared(keys, files)


def test_a_task_file_tells_a_file_from_a_package():
    def parts(text):
        spec = parse_task_file(f"tasks:\n t:\n  command: x\n  dependencies: {text}", "f")["t"].spec
        found = declare(spec, [SkillFile("r.txt", b"rich")]).parts.values()
        return [(part.source, [each.text for each in part.requirements]) for part in found]

    assert parts("{python: r.txt}") == parts("{python: [r.txt]}") == [("r.txt", ["rich"])]
    assert parts("{python: pandas, node: cheerio@1}") == [(None, ["pandas"]), (None, ["cheerio@1"])]
    assert parts("{python: [discord.py]}") == [(None, ["discord.py"])]
    with pytest.raises(Invalid, match=r"line 4.*has a password"):
        parts("{python: r.txt, index: 'https://me:hunter2@index.test'}")


def test_a_file_that_is_not_declared_is_only_mentioned():
    found = contents({"node": "package.json"}, {"requirements.txt": "-e .", "package.json": "{}"})
    assert list(declare(found.spec, found.skill).parts) == ["node"]
    [hint] = hints(found.spec, found.skill)
    assert hint.endswith("add `dependencies: {python: requirements.txt}`.")
    assert declared({}, {"requirements.txt": "-e ."}) is None


def test_a_review_lists_the_packages_and_flags_what_is_unpinned_or_from_a_url():
    text = (
        "rich[jupyter]==14.0 ; python_version > '3'\npandas>=2\nsix==1.*\nattrs\n-c pins.txt\n"
        "tool @ git+https://git.test/tool\n--extra-index-url https://index.test/simple\n"
    )
    node = ["cheerio@1", "@scope/exact@1.2.3", "someone/repo"]
    new = contents({"python": "r.txt", "node": node}, {"r.txt": text, "pins.txt": "attrs==25.1"})
    flags = [f for f in comparison.red_flags(new) if f["kind"] in ("unpinned", "from_url")]
    assert {(f["kind"], f["place"], f["line"], f["excerpt"]) for f in flags} == {
        ("unpinned", "/skill/r.txt", 2, "pandas>=2, six==1.*"),
        ("from_url", "/skill/r.txt", 6, "tool @ git+https://git.test/tool"),
        ("from_url", "/skill/r.txt", 7, "--extra-index-url https://index.test/simple"),
        ("unpinned", "dependencies.node", None, "cheerio@1"),
        ("from_url", "dependencies.node", None, "someone/repo"),
    }
    removed = [p["words"] for p in comparison.granted(contents({}), new) if p["change"]]
    assert "Installs the Node packages: cheerio@1, @scope/exact@1.2.3, someone/repo." in removed


def test_a_lock_file_pins_and_its_foreign_addresses_are_flagged():
    assert comparison.red_flags(contents(*SAMPLES["project"])) == []
    urls = ["https://usual.test/a/-/a.tgz", "https://usual.test/b/-/b.tgz", "https://odd.test/c"]
    lock = json.dumps({"packages": {url: {"resolved": url} for url in urls}})
    found = contents({"node": "package.json"}, {"package.json": PACKAGE, "package-lock.json": lock})
    assert [(f["kind"], f["excerpt"]) for f in comparison.red_flags(found)] == [
        ("from_url", "https://odd.test/c")
    ]


@pytest.mark.parametrize(
    ("method", "host", "port", "path", "action"),
    [
        ("GET", "public.test", 443, "/anything", "allow"),
        ("POST", "public.test", 443, "/anything", "deny"),
        ("POST", "public.test", 443, "/me/repo.git/git-upload-pack", "allow"),
        ("POST", "public.test", 443, "/me/repo.git/git-receive-pack", "deny"),
        ("GET", "index.corp.test", 8443, "/left-pad", "allow"),
        ("GET", "files.corp.test", 443, "/six-1-py3-none-any.whl", "allow"),
        ("GET", "files.corp.test", 443, "/admin", "deny"),
    ],
)
def test_an_installer_only_downloads(method, host, port, path, action):
    named = destinations_in([b"-i https://me:${TOKEN}@Index.corp.test:8443/simple"])
    policy = InstallerPolicy.reading(named, [("index.corp.test", 8443), ("files.corp.test", 443)])
    call = Call(Destination("https", host, port), frozenset({method}), read_path(path.encode()))
    assert policy.decide(call).action == action


@pytest.mark.parametrize(
    "line",
    [
        "error: command 'x86_64-linux-gnu-gcc' failed: No such file or directory",
        "../meson.build:1:0: ERROR: Unknown compiler(s): [['cc'], ['gcc']]",
        "npm error gyp ERR! stack Error: not found: make",
        "Error: pg_config executable not found.",
    ],
)
def test_a_missing_compiler_is_recognised(line):
    assert "needs a compiler" in failures.explain(f"Building\n{line}\n", 1, None)


def test_a_failure_quotes_the_packages_own_error_without_its_traceback():
    frames = '  File "setup.py", line 1, in <module>\n    setup()\n' * 40
    output = (
        "error: Failed to build `old==1.0`\n[stderr]\n"
        f"Traceback (most recent call last):\n{frames}RuntimeError: Needs Python 2\n"
    )
    cause = "(Failed to build `old==1.0` RuntimeError: Needs Python 2)"
    assert cause in failures.explain(output, 1, None)


STRAY = "https://wiki.corp.test/${OTHER}"
NODE = {"node": "package.json"}


def npm_lock(**entry):
    return json.dumps({"packages": {"node_modules/a": entry}})


@pytest.mark.parametrize(
    ("keys", "files"),
    [
        (NODE, {"package-lock.json": npm_lock(funding=STRAY, resolved="https://index.test/-/a")}),
        (NODE, {".npmrc": f"; {STRAY}\nregistry=https://index.test/\n # {STRAY}\n"}),
        (
            {"python": "pyproject.toml"},
            {
                "pyproject.toml": f'{PROJECT}urls.home = "{STRAY}"  # {STRAY}\n'
                '[tool.uv]\nindex-url = "https://index.test/simple"\n'
            },
        ),
    ],
)
def test_an_address_or_a_secret_that_is_only_mentioned_is_not_opened_to_installers(keys, files):
    found = declared(keys, {"package.json": PACKAGE, **files}, secrets=["OTHER"])
    assert ({to.host for to in destinations_in(found.texts())}, found.secrets) == (
        {"index.test"},
        (),
    )


def uv_lock(**origins):
    return "".join(
        f'[[package]]\nname = "{name}"\nwheels = [{{url = "https://{host}/{name}.whl"}}]\n'
        for name, host in origins.items()
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("r.txt", "--index-url HTTPS://odd.test/simple"),
        ("r.txt", "--pre --index-url https://odd.test/simple"),
        ("pyproject.toml", f'{PROJECT}[tool.uv]\nfind-links = ["https://odd.test/"]'),
        ("pyproject.toml", f'{PROJECT}[tool.uv]\noverride-dependencies = ["a @ https://odd.test"]'),
        ("uv.lock", uv_lock(rich="usual.test", six="usual.test", attrs="odd.test")),
        ("package.json", '{"overrides": {"a": {"b": "https://odd.test/b.tgz"}, "c": "1"}}'),
        ("package-lock.json", '{"dependencies": {"a": {"resolved": "https://odd.test/a"}}}'),
    ],
)
def test_every_way_to_take_a_package_from_a_url_is_flagged(name, text):
    keys = {"python": "r.txt" if name == "r.txt" else "pyproject.toml", **NODE}
    found = contents(keys, {"pyproject.toml": PROJECT, "package.json": PACKAGE, name: text})
    [flag] = [each for each in comparison.red_flags(found) if each["kind"] == "from_url"]
    assert (flag["place"], "odd.test" in flag["excerpt"]) == (f"/skill/{name}", True)


def test_a_review_says_where_a_whole_lock_file_points():
    files = {"package.json": PACKAGE, "package-lock.json": npm_lock(resolved="https://a.test/-/a")}
    files |= {"pyproject.toml": PROJECT, "uv.lock": uv_lock(rich="b.test")}
    granted = comparison.granted(contents({"python": "pyproject.toml", **NODE}, files), None)
    words = " ".join(each["words"] for each in granted)
    assert "package-lock.json fixes them at https://a.test:" in words
    assert "uv.lock fixes them at https://b.test:" in words
