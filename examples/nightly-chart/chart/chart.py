"""Draws the daily revenue of each region, for the last 30 days that have orders."""

import pandas as pd
from matplotlib import pyplot

orders = pd.read_csv("orders.csv", parse_dates=["day"])
daily = orders.pivot_table("amount", "day", "region", aggfunc="sum", fill_value=0).tail(30)

axes = daily.plot(title="Revenue by region", xlabel="", ylabel="EUR", marker="o", figsize=(9, 4))
axes.set_ylim(bottom=0)
pyplot.savefig("out/revenue.png", dpi=150, bbox_inches="tight")
print(f"{len(daily)} days, {daily.to_numpy().sum():,.2f} EUR in all.")
