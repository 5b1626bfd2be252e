# Draws each region's daily revenue from the workspace's orders.csv, every night.
# pandas and matplotlib are installed once, at approval. The job itself has no network.
#
#   midwatch files push -w sales data
#   midwatch apply
#   midwatch run revenue-chart
#   midwatch files cat -w sales out/revenue.png > revenue.png
tasks:
  revenue-chart:
    skill: ./chart
    command: python3 /skill/chart.py
    dependencies:
      python: requirements.txt
    workspace: sales
    write: [out/]
    schedule: "0 3 * * *"
    timezone: Europe/Berlin
