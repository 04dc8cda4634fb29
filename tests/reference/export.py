"""Write the data sets that make.R reads: python export.py FOLDER."""

import re
import sys
from pathlib import Path

import regformula as rf

sys.path.insert(0, str(Path(__file__).parents[1]))
from samples import panel

folder = Path(sys.argv[1])
script = Path(__file__).with_name("make.R").read_text()
for name in {"penguins", *re.findall(r'"(\w+::[\w.]+)"', script)}:
    rf.datasets.load(name).to_csv(folder / f"{name.replace('::', '-')}.csv", index=False)
panel().to_csv(folder / "panel.csv", index=False)
