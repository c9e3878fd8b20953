import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    """A page's examples. Its path is absolute, or from the repository's root."""
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
