"""Draws docs/speed.svg from the table in the README."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
ROW = re.compile(r"^\| (.+) \| (AVX\S+) \| ([\d.]+) \| (.+), ([\d.]+) \| ([\d.]+x) \|$", re.MULTILINE)

matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "outrider", "font.size": 9})
rows = ROW.findall((ROOT / "README.md").read_text())
figure = Figure((7.5, 0.5 + 0.55 * len(rows)), layout="constrained")
axes = figure.subplots()
for place, (_, _, ours, peer, theirs, ratio) in enumerate(rows):
    axes.bar_label(axes.barh(place - 0.2, float(ours), 0.38, color="#c8551b"), [f"Outrider: {ratio}"], padding=4)
    axes.bar_label(axes.barh(place + 0.2, float(theirs), 0.38, color="#a9b1ba"), [peer], padding=4)
axes.set_yticks(range(len(rows)), [f"{name.replace('`', '')}\n{cpu}" for name, cpu, *_ in rows])
axes.set_xlabel("Tokens a second")
axes.invert_yaxis()
axes.margins(x=0.2)
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(ROOT / "docs" / "speed.svg", metadata={"Date": None})
