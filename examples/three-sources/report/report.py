"""Writes the day's report from the merged table."""

import csv
import os
from pathlib import Path

day = os.environ["MIDWATCH_DATE"]
with open(f"merged/{day}.csv", newline="") as file:
    lines = [
        f"- {row['shop']}: {row['orders']} orders, {row['refunds']} refunds, {row['visits']} visits"
        for row in csv.DictReader(file)
    ]
report = "\n".join([f"# Shops on {day}", "", *lines, ""])
Path("reports").mkdir(exist_ok=True)
Path(f"reports/{day}.md").write_text(report)
print(report, end="")
