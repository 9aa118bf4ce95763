"""The code blocks of the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def pages(root=ROOT):
    return sorted([*root.glob("*.md"), *root.glob("docs/*.md")])


def blocks(language, root=ROOT):
    """By page and number."""
    return {
        f"{page.stem}_{number}": code
        for page in pages(root)
        for number, code in enumerate(
            re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)
        )
    }
