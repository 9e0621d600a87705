"""The table of formats."""

import lzma
import re
import sys
from types import ModuleType

from support.helpers import cli, read, rows, write
from support.places import ROOT

from gpushard.formats import format_table


def test_the_manuals_example_of_a_new_format_needs_only_its_module_and_row(monkeypatch):
    section = read(ROOT / "docs/development.md").partition("### A format")[2]
    module, row = re.findall(r"```python\n(.*?)```", section, re.DOTALL)[:2]
    monkeypatch.setitem(sys.modules, "gpushard.formats.xz", ModuleType("xz"))
    exec(module, vars(sys.modules["gpushard.formats.xz"]))
    names = {"Format": format_table.Format, "Compression": object}
    exec(row.replace("\nFormat(", "\nrow = Format("), names)
    monkeypatch.setattr(format_table, "FORMATS", (names["row"], *format_table.FORMATS))

    data = rows().encode()
    write("in.xz", lzma.compress(data))
    cli("run -i in.xz -o out.txt.xz -- sh -c", "tr a-z A-Z | xz")
    with lzma.open("out.txt.xz") as file:
        assert file.read() == data.upper()
    assert "cut off" in cli("split --job other", write("cut", lzma.compress(data)[:-9]), status=2)


def test_no_two_formats_claim_one_name_or_suffix():
    claimed = [word for format in format_table.FORMATS for word in (format.name, *format.suffixes)]
    assert len(claimed) == len(set(claimed))
