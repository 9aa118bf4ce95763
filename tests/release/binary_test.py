"""C that is compiled with a release's c.h runs on this build's libferrule_c.so."""

import os
import re
import tempfile
import unittest
from pathlib import Path

import releases
from programs import BUILD, run

# Programs pass these by value or in arrays, so they cannot grow at their ends as the others can.
FIXED_SIZE = ("ferrule_buffer", "ferrule_tensor")


def layout_printer(header):
    """A C program that prints each constant of that header, and the place of each field."""
    numbers = re.findall(r"\bFERRULE_\w+", header)
    for name, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", header, re.S):
        for field in re.findall(r"(\w+)(?:\)\(.*\))?;", body):
            numbers += [f"offsetof({name}, {field})", f"sizeof((({name}*)0)->{field})"]
    numbers += [f"sizeof({name})" for name in FIXED_SIZE]
    lines = "".join(f'printf("{number} = %ld\\n", (long){number});\n' for number in numbers)
    return f"#include <ferrule/c.h>\n#include <stdio.h>\nint main(void) {{\n{lines}}}\n"


class Binary(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.folder = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        cls.source = releases.find(os.environ["RELEASE"]).unpack(cls.folder / "source")
        header = (cls.source / "include/ferrule/c.h").read_text()
        cls.header = re.sub(r"/\*.*?\*/", "", header, flags=re.S)
        cls.functions = re.findall(r"\b(ferrule_\w+)\(", cls.header)

        # Programs link with a hollow copy of the released library. So they ask the loader for its
        # name and its symbols, and have seen nothing of this build until they start.
        recipe = (cls.source / "c/CMakeLists.txt").read_text()
        [version] = re.findall(r"SOVERSION (\d+)", recipe)
        stub, cls.library = cls.folder / "stub.c", cls.folder / "stub.so"
        stub.write_text("".join(f"void {name}(void) {{}}\n" for name in cls.functions))
        run("cc", "-shared", f"-Wl,-soname,libferrule_c.so.{version}", stub, "-o", cls.library)

    def output_of(self, code, headers_of=None):
        include = (headers_of or self.source) / "include"
        program = self.folder / code.stem
        flags = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-Wl,-z,now"]
        run("cc", *flags, "-I", include, code, self.library, "-o", program)
        return run(program, LD_LIBRARY_PATH=BUILD)

    def test_its_own_test_of_the_c_api(self):
        self.output_of(self.source / "tests/c/c_api_test.c")

    def test_every_option_has_its_meaning(self):
        self.output_of(Path(__file__).with_name("options.c"))

    def test_every_record_has_its_meaning(self):
        self.output_of(Path(__file__).with_name("records.c"))

    def test_every_function_is_found(self):
        code = self.folder / "functions.c"
        table = "".join(f"(void (*)(void)){name},\n" for name in self.functions)
        code.write_text(
            f"#include <ferrule/c.h>\nvoid (*all[])(void) = {{\n{table}}};\nint main(void) {{}}\n"
        )
        self.output_of(code)

    def test_no_field_or_constant_has_moved(self):
        """No run can tell two counters apart that are both zero, but the compiler can."""
        code = self.folder / "layout.c"
        code.write_text(layout_printer(self.header))
        then, now = (self.output_of(code, headers_of=root) for root in (self.source, releases.ROOT))
        self.assertIn("offsetof(ferrule_join_options, interrupt)", then)
        self.assertEqual(then.splitlines(), now.splitlines())


if __name__ == "__main__":
    unittest.main()
