"""The manual's C++ and C programs run, and its links lead somewhere."""

import re
import tempfile
import unittest
from pathlib import Path

from pages import ROOT, pages
from programs import build_manual, run_in_pairs


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


class Docs(unittest.TestCase):
    def test_programs(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        run_in_pairs(build_manual(ROOT, folder))

    def test_links(self):
        for page in pages():
            for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
                with self.subTest(page=page.name, link=f"{path}#{anchor}"):
                    target = page.parent / path if path else page
                    self.assertTrue(target.exists())
                    self.assertTrue(not anchor or anchor in anchors_of(target))


if __name__ == "__main__":
    unittest.main()
