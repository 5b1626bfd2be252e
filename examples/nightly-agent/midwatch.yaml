# An agent that reads the workspace's notes each night, and keeps one digest up to date.
#
#   echo "$OPENAI_API_KEY" | midwatch secret set OPENAI_API_KEY
#   midwatch files push -w notes FOLDER
#   midwatch apply
#   midwatch run nightly-digest
#   midwatch files cat -w notes digest.md
tasks:
  nightly-digest:
    skill: ./agent
    command: python3 /skill/agent.py
    workspace: notes
    write: [digest.md]
    allow: [POST https://api.openai.com/v1/chat/completions]
    secrets: [OPENAI_API_KEY]
    env:
      OPENAI_BASE_URL: https://api.openai.com/v1
      MODEL: gpt-4o-mini
    budget: 0.50
    unmetered: refuse
    transcript: true
    guardrails: {prompt: true}
    schedule: "0 3 * * *"
    timezone: Europe/Berlin
