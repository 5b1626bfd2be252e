# Fetches three sources each night, merges them, and sends a report. Put your own host in place of
# data.example.com; each source is a CSV file with the columns `shop` and `count`.
#
#   midwatch apply
#   midwatch run report --pipeline --for 2026-12-22
#   midwatch backfill report --from 2026-12-01 --to 2026-12-21
x-fetch: &fetch
  command: >-
    curl --fail --silent --show-error --create-dirs --output "raw/$MIDWATCH_DATE/$SOURCE.csv"
    "https://data.example.com/$SOURCE?day=$MIDWATCH_DATE"
  workspace: shops
  read: []
  write: [raw/]
  allow: [GET https://data.example.com/**]
  schedule: "0 3 * * *"
  timezone: Europe/Berlin

tasks:
  fetch-orders: {<<: *fetch, env: {SOURCE: orders}}
  fetch-refunds: {<<: *fetch, env: {SOURCE: refunds}}
  fetch-visits: {<<: *fetch, env: {SOURCE: visits}}

  merge:
    after: [fetch-orders, fetch-refunds, fetch-visits]
    skill: ./merge
    command: python3 /skill/merge.py
    workspace: shops
    write: [merged/]

  report:
    after: merge
    skill: ./report
    command: python3 /skill/report.py
    workspace: shops
    write: [reports/]
    deliver: {files: [reports/*.md]}
