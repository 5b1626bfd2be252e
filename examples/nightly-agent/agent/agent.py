"""A tool loop over any OpenAI-compatible server. The model's final answer becomes the digest."""

import json
import os
import sys
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

DIGEST = Path("digest.md")
MAX_TURNS = 12
TASK = (
    "Read the notes in this workspace, and digest.md if it exists. Then answer with the whole "
    "new digest in Markdown: what was decided, what is open, and what is due soon."
)


def list_files():
    """List the files of the workspace."""
    found = (path for path in sorted(Path().rglob("*")) if path.is_file())
    return "\n".join(str(path) for path in found if not is_hidden(path))


def read_file(path):
    """Read one file of the workspace."""
    wanted = Path(path).resolve().relative_to(Path.cwd())
    if is_hidden(wanted):
        raise ValueError("hidden files are not notes")
    return wanted.read_text(errors="replace")[:20_000]


TOOLS = {"list_files": (list_files, []), "read_file": (read_file, ["path"])}


def is_hidden(path):
    return any(part.startswith(".") for part in path.parts)


def tool_schema(name):
    tool, arguments = TOOLS[name]
    properties = {argument: {"type": "string"} for argument in arguments}
    parameters = {"type": "object", "properties": properties, "required": arguments}
    function = {"name": name, "description": tool.__doc__, "parameters": parameters}
    return {"type": "function", "function": function}


def ask(messages):
    body = {
        "model": os.environ["MODEL"],
        "messages": messages,
        "tools": [tool_schema(name) for name in TOOLS],
        "max_tokens": int(os.environ.get("MAX_TOKENS", "1500")),
    }
    # This is a placeholder. The gateway replaces it with the real key.
    key = os.environ["OPENAI_API_KEY"]
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    url = f"{os.environ['OPENAI_BASE_URL']}/chat/completions"
    try:
        with urlopen(Request(url, json.dumps(body).encode(), headers), timeout=300) as reply:
            return json.load(reply)["choices"][0]["message"]
    except HTTPError as error:
        sys.exit(f"The model call failed with {error.code}: {error.read().decode()}")


def call_tool(call):
    """An error goes back to the model, which can then try something else."""
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    print(name, arguments, flush=True)
    try:
        result = TOOLS[name][0](**json.loads(arguments or "{}"))
    except (KeyError, OSError, TypeError, ValueError) as error:
        result = f"That failed: {error!r}"
    return {"role": "tool", "tool_call_id": call["id"], "content": result}


def main():
    messages = [{"role": "user", "content": TASK}]
    for _ in range(MAX_TURNS):
        answer = ask(messages)
        if calls := answer.get("tool_calls"):
            messages += [answer, *map(call_tool, calls)]
        elif digest := (answer.get("content") or "").strip():
            DIGEST.write_text(digest + "\n")
            print(f"Updated {DIGEST}.")
            return
    sys.exit(f"The model gave no digest in {MAX_TURNS} turns.")


main()
