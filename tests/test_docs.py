"""The manual is true: its examples run, its reference is current, and its links lead somewhere."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support.helpers import call, read, write
from support.places import ROOT

from gpushard.cli import app

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", read(page), re.DOTALL | re.MULTILINE)


@pytest.fixture
def shell(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")

    def run(script):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.run(["bash", "-e", "-c", script], check=False, **options)

    return run


@pytest.mark.slow
def test_the_readmes_example_can_be_pasted(shell):
    example = code_blocks(ROOT / "README.md")[1][1]
    ended = shell(example)
    assert ended.returncode == 0, ended.stdout
    assert ended.stdout.splitlines()[-1] == example.rpartition("# ")[2].strip()


@pytest.mark.slow
def test_the_tutorials_commands_print_what_it_shows(shell):
    commands_run = 0
    for language, block in code_blocks(ROOT / "docs/tutorial.md"):
        if language == "python":
            write(block.splitlines()[0].removeprefix("# "), block)
            continue
        for step in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            command, _, shown = step.partition("\n")
            is_failure = "rror: " in shown
            if command.startswith("gpushard "):
                ended = call("", *shlex.split(command)[1:], status=None)
                printed = ended.stdout + ended.stderr
            else:
                ended = shell(command)
                printed = ended.stdout
            pattern = ".*".join(map(re.escape, re.split(r"\n?\.\.\.\n?", shown)))
            assert re.fullmatch(pattern, printed, re.DOTALL), f"{command}\n{printed}"
            assert (ended.returncode != 0) == is_failure, f"{command}\n{printed}"
            commands_run += 1
    assert commands_run >= 15


def test_the_reference_is_current():
    for path, text in runpy.run_path(ROOT / "docs/generate.py")["pages"]().items():
        assert read(path) == text, "Run `make docs`."


def anchors(page):
    headings = re.findall(r"^#+ (.*)", read(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_command_lines_in_the_manual_have_only_real_flags():
    text = "\n".join(read(page) for page in PAGES if page.name != "reference.md")
    pattern = r"(?:^|`|\$ )gpushard ([a-z]+) (-[^`\n#]*)"
    found = re.findall(pattern, text.replace("\\\n", " "), re.MULTILINE)
    assert len(found) > 40
    for name, arguments in found:
        known = {flag for option in app.commands[name].params for flag in option.opts}
        own_arguments = shlex.split(arguments.partition("-- ")[0])
        flags = {argument for argument in own_arguments if argument.startswith("-")}
        assert flags <= known | {"-"}, f"gpushard {name} {arguments}"
