# Posts a summary of the workspace's orders.csv to Slack on weekday mornings.
# The job never learns the webhook's address.
#
#   echo 'https://hooks.slack.com/services/...' | midwatch secret set SLACK_WEBHOOK_URL --kind url
#   midwatch files push -w sales data
#   midwatch apply
#   midwatch run sales-report
tasks:
  sales-report:
    skill: ./report
    command: bash /skill/report.sh
    workspace: sales
    read: [orders.csv]
    write: []
    allow: [POST https://hooks.slack.com/services/**]
    secrets: [SLACK_WEBHOOK_URL]
    schedule: "0 8 * * mon-fri"
    timezone: America/New_York
    at_most_once: true   # A lost report is better than two.
