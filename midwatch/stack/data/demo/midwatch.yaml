tasks:
  demo-report:
    skill: ./sales-report
    command: python3 /skill/report.py
    workspace: demo
    write: [reports/]
    timeout: 2m
