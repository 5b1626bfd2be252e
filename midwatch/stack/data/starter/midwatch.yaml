# yaml-language-server: $schema=./midwatch.schema.json
# `midwatch apply` reads this file. Nothing runs until you have reviewed and approved it.
tasks:
  hello:
    skill: ./hello                    # a folder of code, read-only at /skill
    command: python3 /skill/hello.py  # starts in /workspace, among your files
    write: [out/]                     # the only place that it may change
    timeout: 5m

    # A job has no network until you name a host. A secret reaches it only as a placeholder.
    # allow: [api.openai.com]
    # secrets: [OPENAI_API_KEY]       # midwatch secret set OPENAI_API_KEY
    # budget: 1.00                    # US dollars a run, on models
    # unmetered: refuse               # no route whose cost cannot be counted

    # schedule: "0 3 * * *"
    # timezone: $timezone
