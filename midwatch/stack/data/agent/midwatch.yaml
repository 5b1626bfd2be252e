# yaml-language-server: $schema=midwatch.schema.json
# `midwatch apply` reads this file. Nothing runs until you have reviewed and approved it.
tasks:
  report:
    agent: $agent   # needs a key: midwatch secret set $secret
    prompt: |
      Look through the workspace, and keep a short summary of it in out/report.md.
      Answer with what changed since the last report.
    write: [out/]     # the only place that it may change
    budget: 1.00      # US dollars for one run
    monthly_budget: 20

    # It reaches its model and nothing else, until you name a host.
    # allow: [GET news.example.com]

    # timeout: 30m    # the default is 10m
    # deliver: {output: true}   # sends its answer to your channels
    # schedule: "0 3 * * *"
    # timezone: $timezone
