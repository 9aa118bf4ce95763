"""Compares nccl/abi.h and the library's symbols with NVIDIA's nccl.h.

usage: abi_test.py COMPILER LIBRARY FOLDER_OF_NCCL_H FOLDER_OF_CUDA_H
"""

import ctypes
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

COMPILER, LIBRARY, NCCL_FOLDER, CUDA_FOLDER = sys.argv[1:]
OURS = Path(__file__).resolve().parents[2] / "nccl/abi.h"
THEIRS = Path(NCCL_FOLDER, "nccl.h")
INVALID_USAGE = 5

# The fields that the library reads. It knows only the beginning of some of these structs.
FIELDS = {
    "ncclUniqueId": ["internal"],
    "ncclConfig_t": ["size", "magic", "version", "blocking"],
    "ncclCollConfig_t": ["size", "magic", "version", "launchCompletionEvent"],
    "ncclEncryptionConfig_t": ["size", "magic", "version", "mode", "psk"],
}


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def code_of(header):
    return re.sub(r"/\*.*?\*/|//[^\n]*", "", header.read_text(), flags=re.DOTALL)


def functions_in(header):
    return set(re.findall(r"(?:ncclResult_t|void|char\*)\s+(p?nccl\w+)\(", code_of(header)))


def facts_to_compare():
    """C++ expressions. An older nccl.h lacks some of our names, and those are left out."""
    ours, known = code_of(OURS), set(re.findall(r"\w+", code_of(THEIRS)))
    facts = [f"typeid({name}).name()" for name in functions_in(OURS) & known]
    constants = re.findall(r"#define (\w+)", ours)
    for name, enumerators in re.findall(r"enum (\w+) : int {(.*?)}", ours, re.DOTALL):
        if name in known:
            facts.append(f"sizeof({name})")
            constants += re.findall(r"\w+", enumerators)
    facts += [f"static_cast<long>({name})" for name in constants if name in known]
    for struct, fields in FIELDS.items():
        for field in fields if struct in known else []:
            if field in known:
                facts.append(f"offsetof({struct}, {field})")
                facts.append(f"typeid(decltype({struct}::{field})).name()")
    return [*facts, "sizeof(ncclUniqueId)", "alignof(ncclUniqueId)"]


def evaluate(facts, header):
    lines = "".join(f"std::cout << ({fact}) << '\\n';\n" for fact in facts)
    includes = "".join(f"#include <{name}>\n" for name in (header, "iostream", "typeinfo"))
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(folder, "facts.cpp"), Path(folder, "facts")
        source.write_text(f"{includes}int main() {{\n{lines}}}\n")
        flags = ["-std=c++20", "-w", "-DNCCL_OS_LINUX", "-isystem", CUDA_FOLDER]
        run(COMPILER, *flags, source, "-o", program)
        # NVIDIA's structs have their version in their name.
        printed = re.sub(r"\d+(nccl[A-Za-z]*Config)_(t|v\d{5})", r"\1", run(program))
    return dict(zip(facts, printed.split(), strict=True))


class Abi(unittest.TestCase):
    maxDiff = None
    exported = set(run("nm", "-Dj", "--defined-only", LIBRARY).split())

    def test_declarations_agree(self):
        facts = facts_to_compare()
        self.assertGreater(len(facts), 80)
        self.assertEqual(evaluate(facts, OURS), evaluate(facts, THEIRS))

    def test_every_function_exists(self):
        declared = functions_in(THEIRS)
        self.assertLessEqual({"ncclAllReduce", "pncclAllReduce", "ncclGetLastError"}, declared)
        self.assertEqual(declared - self.exported, set())

    def test_nothing_else_is_exported(self):
        self.assertEqual([name for name in self.exported if not re.match("p?nccl", name)], [])
        self.assertIn("soname: [libnccl.so.2]", run("readelf", "-d", LIBRARY))

    def test_the_rest_refuse_with_a_message(self):
        library = ctypes.CDLL(LIBRARY)
        library.ncclGetLastError.restype = ctypes.c_char_p
        rest = {name for name in self.exported if name.startswith("nccl")} - functions_in(OURS)
        self.assertIn("ncclCommGrow", rest)
        for name in rest - {"ncclGroupSimulateEnd"}:
            self.assertEqual(library[name](), 0 if "Team" in name else INVALID_USAGE, name)
            message = library.ncclGetLastError(None).decode()
            self.assertRegex(message, f"^{name}: Ferrule does not support .")


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
