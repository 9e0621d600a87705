"""--help, --help-all, shell completion and the API's docstrings."""

import inspect
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from click.shell_completion import ShellComplete
from support.helpers import call

import gpushard
from gpushard.cli import app
from gpushard.commands.help_pages import HELP_PAGES


@pytest.fixture(autouse=True)
def narrow_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


@pytest.mark.parametrize("command", ["", *app.commands])
def test_the_full_help_fits_80_columns_and_spells_every_flag_out(command):
    shown = call(f"{command} --help-all" if command else "--help").stdout
    assert max(map(len, shown.splitlines())) <= 80
    assert "<bool>" not in shown and "…" not in shown
    assert not any(line.endswith("...") for line in shown.splitlines()[1:])
    words = set(shown.replace(",", " ").split())
    for option in app.commands.get(command, app).params:
        assert option.name in ("inputs", "calls") or set(option.opts) <= words


@pytest.mark.parametrize("command", app.commands)
def test_the_short_help_fits_50_lines_with_two_examples(command):
    shown = call(f"{command} --help").stdout
    assert len(shown.splitlines()) <= 50
    assert shown.count(f"\n    gpushard {command}") == 2
    assert "--help-all" in shown


@pytest.mark.parametrize("command", app.commands)
def test_the_examples_parse(command):
    for _, line in HELP_PAGES[command].examples:
        arguments = shlex.split(line.partition(" -- ")[0])[2:]
        assert app.commands[command].make_context(command, arguments).args == []


def completions(line):
    *arguments, incomplete = line.split(" ")
    items = ShellComplete(app, {}, "gpushard", "").get_completions(arguments, incomplete)
    return ["<file>" if item.type == "file" else item.value for item in items]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("su", ["submit"]),
        ("run --prec", ["--precision"]),
        ("run --precision ", ["float32", "tf32", "float16", "bfloat16"]),
        ("run --expect n", ["nonempty"]),
        ("run --shards-per-start ", ["auto"]),
        ("split --pad ", ["edge", "reflect", "zero"]),
        ("run --shards ", []),
        ("run -i ", ["<file>"]),
        ("split ", ["<file>"]),
    ],
)
def test_completion(line, expected):
    assert completions(line) == expected


@pytest.mark.slow
def test_completion_in_bash_as_documented():
    script = """
        eval "$(_GPUSHARD_COMPLETE=bash_source gpushard)"
        COMP_WORDS=(gpushard run --expect r) COMP_CWORD=3
        _gpushard_completion gpushard
        echo "${COMPREPLY[@]}"
    """
    path = f"{Path(sys.executable).parent}:/usr/bin:/bin"
    assert subprocess.check_output(["bash", "-c", script], env={"PATH": path}) == b"rows\n"


@pytest.mark.parametrize("name", sorted(set(gpushard.__all__) - {"Error"}))
def test_the_apis_docstrings_list_arguments_results_and_errors(name):
    function = getattr(gpushard, name)
    signature = inspect.signature(function)
    for parameter in signature.parameters:
        assert f"\n    {parameter}: " in function.__doc__
    assert "\nRaises:\n" in function.__doc__
    assert ("\nReturns:\n" in function.__doc__) == (signature.return_annotation is not None)
