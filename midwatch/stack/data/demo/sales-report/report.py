"""Sums up orders/*.csv in reports/sales.md, and shows two things that a job cannot do."""

import csv
import os
import subprocess
import urllib.error
import urllib.request
from collections import defaultdict
from decimal import Decimal
from pathlib import Path

print("Kernel:", subprocess.getoutput("dmesg").splitlines()[0].partition("] ")[2])

revenue: dict[str, Decimal] = defaultdict(Decimal)
for path in sorted(Path("orders").glob("*.csv")):
    with path.open(newline="", encoding="utf-8-sig") as file:
        for order in csv.DictReader(file):
            revenue[order["product"]] += int(order["quantity"]) * Decimal(order["price"])
    print("Read", path)

ranked = sorted(revenue, key=revenue.__getitem__, reverse=True)
lines = [
    f"# Sales as of {os.environ['MIDWATCH_DATE']}",
    "",
    "| Product  | Revenue |",
    "|----------|--------:|",
    *(f"| {product:<8} | {revenue[product]:>7} |" for product in ranked),
    f"| Total    | {sum(revenue.values()):>7} |",
    "",
    f"Written by run {os.environ['MIDWATCH_RUN_ID']}.",
]
Path("reports").mkdir(exist_ok=True)
Path("reports/sales.md").write_text("\n".join(lines) + "\n")
print("Wrote reports/sales.md")

try:
    Path("orders/week-1.csv").write_text("")
except OSError as error:
    print("Overwriting the orders:", error.strerror)

try:
    urllib.request.urlopen("https://not-allowed.test/upload", data=b"the orders", timeout=20)
except urllib.error.HTTPError as error:
    print("Sending them to a host that the task does not allow:", error)
