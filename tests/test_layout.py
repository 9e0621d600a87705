"""Rules of the source's layout that import-linter cannot express."""

import ast
import tomllib
from collections import Counter

import pytest
from support.places import ROOT

from gpushard.formats.format_table import FORMATS

TOPS = ("gpushard", "splitter", "runner", "merger")
SOURCE = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_text())
    for top in TOPS
    for path in (ROOT / top).rglob("*.py")
}


def nodes(kind):
    return [
        (path, n) for path, tree in SOURCE.items() for n in ast.walk(tree) if isinstance(n, kind)
    ]


@pytest.mark.slow
def test_no_format_is_compared_by_name_outside_its_own_module():
    names = {word for format in FORMATS for word in (format.name, *format.suffixes)}
    comparing = {
        path
        for path, comparison in nodes(ast.Compare | ast.MatchValue)
        for node in ast.walk(comparison)
        if isinstance(node, ast.Constant) and node.value in names
    }
    assert comparing <= {
        "splitter/text/dialect.py",
        "gpushard/formats/volumes/mrc.py",
        "gpushard/formats/volumes/zarr_n5.py",
    }


def test_no_two_classes_have_one_name():
    counts = Counter(node.name for path, node in nodes(ast.ClassDef) if "/demo/" not in path)
    assert [name for name, count in counts.items() if count > 1] == []


def test_the_wheel_has_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {path.rpartition("/")[0].replace("/", ".") for path in SOURCE}
    assert set(listed) == {f if f.startswith("gpushard") else f"gpushard.{f}" for f in folders}


def test_the_tests_import_nothing_from_the_benchmarks():
    benchmarks = {path.stem for path in (ROOT / "benchmarks").glob("*.py")}
    imported = set()
    for path in (ROOT / "tests").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module)
    assert imported & benchmarks == set()
