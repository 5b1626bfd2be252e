"""Joins the day's three sources by shop."""

import csv
import os
from collections import defaultdict
from pathlib import Path

SOURCES = ("orders", "refunds", "visits")

day = os.environ["MIDWATCH_DATE"]
shops = defaultdict(dict)
for source in SOURCES:
    with open(f"raw/{day}/{source}.csv", encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            shops[row["shop"]][source] = row["count"]

Path("merged").mkdir(exist_ok=True)
with open(f"merged/{day}.csv", "w", newline="") as file:
    writer = csv.DictWriter(file, ("shop", *SOURCES), restval=0)
    writer.writeheader()
    writer.writerows({"shop": shop, **counts} for shop, counts in sorted(shops.items()))
