"""Installs and packs a build, and builds a user's project against it outside the checkout."""

import os
import shlex
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ["BUILD"])


def run(*command, **environment):
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


class Package(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.project = shutil.copytree(Path(__file__).with_name("consumer"), self.folder / "user")

    def build_with_cmake(self, *flags):
        build = self.project / "build"
        run("cmake", "-S", self.project, "-B", build, "-G", "Ninja", *flags)
        run("cmake", "--build", build, "--target", "trainer", "trainer-c")
        return build

    def check_trainers(self, folder, command, **environment):
        """One in C++ and one in C form a group."""
        arguments = [
            command,
            "master",
            "--listen",
            "127.0.0.1:0",
            "--founding-delay",
            "0",
            "--quiet",
        ]
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as master:
            try:
                environment["FERRULE_MASTER"] = master.stdout.readline().split()[-1]
                with subprocess.Popen(
                    [folder / "trainer"], env=os.environ | environment, stdout=subprocess.PIPE
                ) as other:
                    self.assertEqual(run(folder / "trainer-c", **environment), "3\n")
                    self.assertEqual(other.communicate()[0], b"1\n")
            finally:
                master.terminate()

    def test_find_package(self):
        prefix = self.folder / "with a space"
        run("cmake", "--install", BUILD, "--prefix", prefix)
        self.check_trainers(
            self.build_with_cmake(f"-DCMAKE_PREFIX_PATH={prefix}"), prefix / "bin/ferrule"
        )
        [shared] = prefix.rglob("libferrule_c.so")
        exported = run("nm", "-Dj", "--defined-only", shared).split()
        self.assertEqual([name for name in exported if not name.startswith("ferrule_")], [])
        [nccl] = prefix.rglob("libnccl*")
        self.assertEqual(nccl, prefix / "lib/ferrule/libnccl.so.2")
        self.assertEqual(run(prefix / "bin/ferrule", "nccl-path"), f"{nccl.resolve()}\n")

    def test_cpack_and_pkg_config(self):
        run("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", self.folder)
        [deb], [rpm], [archive] = (
            list(self.folder.glob(f"*.{kind}")) for kind in ("deb", "rpm", "xz")
        )
        self.assertRegex(run("dpkg-deb", "-f", deb, "Depends"), r"libmimalloc.*libssl")
        for listing in (run("dpkg-deb", "-c", deb), run("rpm", "-qlp", rpm)):
            for name in ("/usr/bin/ferrule", "/libferrule.a", "/ferrule-master.service"):
                self.assertIn(name, listing)
            self.assertIn("/usr/lib/ferrule/libnccl.so.2", listing)
        self.assertNotIn("nccl", run("rpm", "-qp", "--provides", rpm))

        prefix = self.folder / "unpacked"
        prefix.mkdir()
        run("tar", "-xf", archive, "-C", prefix, "--strip-components=1")
        [description] = prefix.rglob("ferrule.pc")
        for compiler, source, package, program in [
            (["c++", "-std=c++20"], "trainer.cpp", "ferrule", "trainer"),
            (["cc"], "trainer.c", "ferrule", "trainer-c"),
            (["cc"], "trainer.c", "ferrule-c", "trainer-c"),
        ]:
            flags = run(
                "pkg-config", "--cflags", "--libs", package, PKG_CONFIG_PATH=description.parent
            )
            run(*compiler, self.project / source, *shlex.split(flags), "-o", self.project / program)
        self.check_trainers(
            self.project, prefix / "bin/ferrule", LD_LIBRARY_PATH=description.parents[1]
        )

    def test_add_subdirectory(self):
        """With the flags of this build, so that ccache has its objects."""
        flags = shlex.split(os.environ["SAME_FLAGS"])
        build = self.build_with_cmake(f"-DSOURCE_FOLDER={SOURCE}", *flags)
        self.check_trainers(build, BUILD / "bin/ferrule")

    @unittest.skipUnless((SOURCE / ".git").exists(), "not a git checkout")
    def test_fetch_content(self):
        """From here on it is `add_subdirectory`, so this only configures."""
        commit = run("git", "-C", SOURCE, "rev-parse", "HEAD").strip()
        build = self.project / "build"
        run(
            "cmake",
            "-S",
            self.project,
            "-B",
            build,
            "-G",
            "Ninja",
            f"-DGIT_URL=file://{SOURCE}",
            f"-DGIT_TAG={commit}",
        )
        self.assertIn("libferrule.a", run("ninja", "-C", build, "-t", "query", "trainer"))


if __name__ == "__main__":
    unittest.main()
