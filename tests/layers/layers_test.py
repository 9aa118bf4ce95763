"""The source keeps to its layers, and the check of that notices each kind of fault."""

import tempfile
import unittest
from pathlib import Path

from layers import ROOT, faults


class Layers(unittest.TestCase):
    def faults_in(self, files):
        root = Path(self.enterContext(tempfile.TemporaryDirectory())).resolve()
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
        return "\n".join(faults(root))

    def test_the_source(self):
        self.assertEqual(list(faults(ROOT)), [])

    def test_an_include_may_skip_layers_downward(self):
        files = {"collectives/api/a.h": '#include "engine/base/b.h"', "engine/base/b.h": ""}
        self.assertEqual(self.faults_in(files), "")

    def test_an_include_that_points_up_or_across(self):
        for header in "collectives/api/b.h", "collectives/telemetry/b.h":
            for spelling in header, f"../../{header}":
                files = {"collectives/ring/a.cpp": f'#include "{spelling}"', header: ""}
                self.assertIn(f"includes {header}, which is not below", self.faults_in(files))

    def test_a_folder_in_no_layer(self):
        self.assertIn("in no layer", self.faults_in({"engine/new/a.h": ""}))

    def test_headers_that_include_each_other(self):
        files = {"simd/a.h": '#include "simd/b.h"', "simd/b.h": '#include "simd/a.h"'}
        self.assertIn("need each other", self.faults_in(files))

    def test_modules_that_import_each_other(self):
        for back in "from p.a import A", "from . import a", "if TYPE_CHECKING:\n    import p.a":
            files = {"python/p/a.py": "from p import b", "python/p/b.py": back}
            self.assertIn("need each other", self.faults_in(files))


if __name__ == "__main__":
    unittest.main()
