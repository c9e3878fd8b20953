"""Prints a file of `neve bench`'s results as Hydra's metrics, whose names may have no spaces."""

import json
import re
import sys
from pathlib import Path

for row in json.loads(Path(sys.argv[1]).read_bytes())["rows"]:
    print(re.sub(r"[^\w.]+", "-", "{suite}.{case}.{impl}".format(**row), flags=re.ASCII), row["us"], "us")
