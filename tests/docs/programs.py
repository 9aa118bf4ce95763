"""Builds a manual's C++ and C against an installed Ferrule, and runs its programs."""

import contextlib
import os
import subprocess
from pathlib import Path

from pages import blocks

BUILD = Path(os.environ["BUILD"])
PATIENCE_S = 120

# What the fragments take for granted. The manuals of releases need it too, so it only grows.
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


def run(*command, **environment):
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


def build_manual(root, folder, more_cmake=""):
    """Installs this build in `folder`/prefix, and returns the programs, built into its bin/."""
    run("cmake", "--install", BUILD, "--prefix", folder / "prefix")
    [recipe] = blocks("cmake", root).values()
    project = "cmake_minimum_required(VERSION 3.25)\nproject(docs C CXX)\n"
    programs, fragments = [], PRELUDE
    for suffix in ("cpp", "c"):
        for name, code in blocks(suffix, root).items():
            if "main(" not in code:
                fragments += f"void {name}() {{\n{code}}}\n"
                continue
            (folder / f"{name}.{suffix}").write_text(code)
            project += recipe.replace("trainer.cpp", f"{name}.{suffix}").replace("trainer", name)
            programs.append(folder / "prefix/bin" / name)
    (folder / "fragments.cpp").write_text(fragments)
    project += "add_library(fragments fragments.cpp)\n"
    project += "target_link_libraries(fragments ferrule::ferrule)\n"
    (folder / "CMakeLists.txt").write_text(project + more_cmake)
    run(
        "cmake",
        folder,
        "-B",
        folder / "build",
        "-GNinja",
        f"-DCMAKE_PREFIX_PATH={folder}/prefix",
        f"-DCMAKE_RUNTIME_OUTPUT_DIRECTORY={folder}/prefix/bin",
        "-DCMAKE_CXX_FLAGS=-Werror",
    )
    run("cmake", "--build", folder / "build")
    assert len(programs) >= 3, programs
    return programs


@contextlib.contextmanager
def running_master(command=BUILD / "bin/ferrule", **environment):
    """Gives its address."""
    with subprocess.Popen(
        [command, "master", "--listen=127.0.0.1:0", "--founding-delay=0", "--quiet"],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        text=True,
    ) as master:
        try:
            yield master.stdout.readline().split()[-1]
        finally:
            master.terminate()


def run_in_pairs(programs):
    with running_master() as address, contextlib.ExitStack() as stack:
        environment = os.environ | {"FERRULE_MASTER": address}
        for program in programs:
            other = subprocess.Popen([program], env=environment, stdout=subprocess.DEVNULL)
            stack.enter_context(other)
            stack.callback(other.kill)
            text = subprocess.check_output([program], env=environment, timeout=PATIENCE_S)
            assert b" 2 peers" in text, (program, text)
            assert other.wait(PATIENCE_S) == 0, program
