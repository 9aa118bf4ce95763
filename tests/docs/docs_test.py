"""Builds the manual's C++ and C against an installed Ferrule, and runs its programs."""

import os
import re
import subprocess
import tempfile
import unittest
from pathlib import Path

from pages import PAGES, blocks

BUILD = Path(os.environ["BUILD"])

# What the fragments take for granted.
PRELUDE = """
#include <ferrule/ferrule.h>
extern ferrule::Communicator comm;
extern std::vector<float> shard, weights, momentum, update, lost;
extern ferrule::SharedState state;
extern float* gradients;
extern ferrule::CudaStream stream;
extern std::size_t count;
extern int device;
void train(ferrule::Communicator&);
void train_one_step(ferrule::Communicator&, std::uint64_t);
"""


def run(*command):
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


class Docs(unittest.TestCase):
    def test_programs(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        run("cmake", "--install", BUILD, "--prefix", folder / "prefix")
        [recipe] = blocks("cmake").values()
        project, programs, fragments = (
            "cmake_minimum_required(VERSION 3.25)\nproject(docs C CXX)\n",
            [],
            PRELUDE,
        )
        for suffix in ("cpp", "c"):
            for name, code in blocks(suffix).items():
                if "main(" not in code:
                    fragments += f"void {name}() {{\n{code}}}\n"
                    continue
                (folder / f"{name}.{suffix}").write_text(code)
                project += recipe.replace("trainer.cpp", f"{name}.{suffix}").replace(
                    "trainer", name
                )
                programs.append(folder / "build" / name)
        (folder / "fragments.cpp").write_text(fragments)
        project += "add_library(fragments fragments.cpp)\n"
        project += "target_link_libraries(fragments ferrule::ferrule)\n"
        (folder / "CMakeLists.txt").write_text(project)
        run(
            "cmake",
            folder,
            "-B",
            folder / "build",
            "-GNinja",
            f"-DCMAKE_PREFIX_PATH={folder}/prefix",
            "-DCMAKE_CXX_FLAGS=-Werror",
        )
        run("cmake", "--build", folder / "build")

        self.assertGreaterEqual(len(programs), 3)
        command = [
            BUILD / "bin/ferrule",
            "master",
            "--listen=127.0.0.1:0",
            "--founding-delay=0",
            "--quiet",
        ]
        master = self.enterContext(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        self.addCleanup(master.terminate)
        os.environ["FERRULE_MASTER"] = master.stdout.readline().split()[-1]
        for program in programs:
            with subprocess.Popen([program], stdout=subprocess.DEVNULL) as other:
                self.assertIn(b" 2 peers", subprocess.check_output([program]))
            self.assertEqual(other.returncode, 0)

    def test_links(self):
        for page in PAGES:
            for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
                with self.subTest(page=page.name, link=f"{path}#{anchor}"):
                    target = page.parent / path if path else page
                    self.assertTrue(target.exists())
                    self.assertTrue(not anchor or anchor in anchors_of(target))


if __name__ == "__main__":
    unittest.main()
