"""The pages of the manual, and their samples."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = {path.stem: path for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))}
PAGES |= {f"guides/{path.stem}": path for path in ROOT.glob("docs/guides/*.md")}
NEED_A_SERVICE = "README", "api", "connectors", "control", "recovery", "guides/agents"


def samples(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```$", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)
