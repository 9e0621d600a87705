"""A record is never executed or altered, wherever its placeholder stands."""

import os
import re
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, example, given, settings, strategies as st
from support.helpers import cli, lines, needs, read, write

from gpushard.base import UsageError
from gpushard.runner.workers.command import text_placeholders
from gpushard.runner.workers.command.options import CommandOptions

PYTHON = [sys.executable, "-SE"]
PRINT = "printf '%s\\n' "
#: Each prints its record, whatever that holds.
ANY_TEXT = [
    ["printf", "%s\\n", "{record}"],
    ["env", "R={record}", "printenv", "R"],
    ["flock", "lock", "printf", "%s\\n", "{record}"],
    ["sh", "-c", PRINT + '"$1"', "sh", "{record}"],
    ["awk", "BEGIN { print ARGV[1] }", "{record}"],
    [*PYTHON, "-c", "import sys; print(sys.argv[1][2:])", "r={record}"],
    ["bash", "-c", "echo x{record} | cut -b 2-"],
    ["bash", "-c", "cat <<< {record}"],
    ["bash", "-c", f"cat <({PRINT}{{record}})"],
    ["sh", "-c", f'r={{record}}; if true; then {PRINT}"$r"; fi 2>&1'],
    ["sh", "-c", f"""{PRINT}"$({PRINT}'{{record}}')" # it's a comment"""],
    ["sh", "-c", f'r={{record}}; s=$r; n=1; {PRINT}"${{s%NONE}}" | head -n $n'],
    ["sh", "-c", f'show() {{ {PRINT}"$1"; }}; for r in {{record}}; do show "$r"; done'],
    *(
        [*shell.split(), PRINT + quoted]
        for shell in (
            "sh -c",
            "bash -ce",
            "bash -Ec",
            "sh -c -e",
            "sh -c --",
            "bash -o pipefail -c",
            "env sh -ec",
            "flock lock bash --norc -c",
        )
        for quoted in ("{record}", '"{record}"', "'{record}'")
    ),
]
#: Each prints a harmless record, and would alter or execute some others.
SOME_TEXT = [
    ["sh", "-c", "echo x{record} | cut -b 2-"],
    ["bash", "-c", "echo -e x{record} | cut -b 2-"],
    ["bash", "-c", "cat <<E\n{record}\nE"],
    ["bash", "-c", "cat <<'E'\n{record}\nE"],
    ["sh", "-c", f'{PRINT}"`{PRINT}{{record}}`"'],
    ["sh", "-c", f'eval "{PRINT}{{record}}"'],
    ["sh", "-c", f'sh -c "{PRINT}{{record}}"'],
    ["sh", "-c", "echo printf %s {record} | sh; echo"],
    ["sh", "-c", "echo x{record} | xargs printf '%s\\n' | cut -b 2-"],
    ["bash", "-c", PRINT + "$'{record}'"],
    ["bash", "-c", PRINT + '"${unset:-{record}}"'],
    ["sh", "-c", "printf x{record}'\\n' | cut -b 2-"],
    ["sh", "-c", """awk 'BEGIN { print "{record}" }' | cat"""],
    ["sh", "-c", "awk -v r={record} 'BEGIN { print r }'"],
    ["sh", "-c", f"""{" ".join(PYTHON)} -c 'print("{{record}}")'"""],
    ["bash", "-c", f'''run="{PRINT}{{record}}"; bash -c "$run" '''],
    ["sh", "-c", f"r={{record}}; s=$r; {PRINT}$s"],
    ["sh", "-c", 'r=x{record}; echo "$r" | cut -b 2-'],
    ["sh", "-c", """r={record}; awk -v r="$r" 'BEGIN { print r }'"""],
    ["sh", "-c", f"for r in {{record}}; do {PRINT}$r; done"],
    ["sh", "-c", f"set -- {{record}}; {PRINT}$1"],
    ["sh", "-c", f"show() {{ {PRINT}$1; }}; show {{record}}"],
    ["sh", "-c", f"export r={{record}}; {PRINT}$r"],
    ["sh", "-c", f"{PRINT}$({PRINT}{{record}})"],
    ["sh", "-c", f'{PRINT}{{record}} | while read r; do {PRINT}"$r"; done'],
    ["bash", "-c", f'read r <<< {{record}}; {PRINT}"$r"'],
    ["bash", "-c", f'r={{record}}; (: $((r + 1))); {PRINT}"$r"'],
    ["bash", "-c", f'r={{record}}; (: "${{PWD:r}}"); {PRINT}"$r"'],
    ["bash", "-c", f'r={{record}}; ([[ r -gt 1 ]]); {PRINT}"$r"'],
    ["bash", "-c", f"f() {{ local -i n={{record}}; }}; (f); {PRINT}{{record}}"],
    ["bash", "-c", f"f() {{ local -i n; n={{record}}; }}; (f); {PRINT}{{record}}"],
    ["bash", "-c", f"(builtin let n={{record}}); {PRINT}{{record}}"],
    ["bash", "-c", f"(RANDOM={{record}}); {PRINT}{{record}}"],
    ["env", "-S", "printf %s\\\\n {record}"],
    ["env", "-Sprintf %s\\\\n {record}"],
    ["flock", "lock", "-c", PRINT + "{record}"],
    ["awk", 'BEGIN { print "{record}" }'],
    ["awk", "-v", "r={record}", "BEGIN { print r }"],
    ["awk", "-vr={record}", "BEGIN { print r }"],
    ["awk", "END { print r }", "r={record}", "/dev/null"],
    [*PYTHON, "-c", "print('{record}')"],
    [*PYTHON, "-cprint('{record}')"],
]
PIECES = ["$(touch RAN)", "`touch RAN`", ";touch RAN;", '");system("touch RAN");("', "\\n", "\\"]
PIECES += ["');open('RAN','w');('", "{record}", "{input}", "$HOME", "%s", *" '\"*~#|&<>(){}$!é-=a1"]
TEXTS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=5).map("".join)


def printed(command, text):
    options, texts = CommandOptions(command=tuple(command)), {"record": text}
    words = text_placeholders.fill_command(command, options, {"input": "filled"}, texts)
    variables = os.environ | text_placeholders.environment_variables(texts)
    return subprocess.run(words, env=variables, capture_output=True, text=True, input="").stdout


@pytest.mark.slow
@pytest.mark.parametrize("command", ANY_TEXT + SOME_TEXT, ids=" ".join)
@settings(
    max_examples=int(os.environ.get("GPUSHARD_TEST_EXAMPLES", 15)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(text=TEXTS | st.from_regex(r"[\w.,:/+=-]+", fullmatch=True))
@example(text="chr1:5-9")
@example(text="a $(touch RAN) b")
@example(text="a[$(touch RAN)]")
@example(text=" a\\n  *")
def test_text_is_never_executed_or_altered(command, text):
    try:
        assert printed(command, text) == f"{text}\n"
    except UsageError as error:
        assert command in SOME_TEXT and re.search(r"[^\w.,:/+=-]", text)
        assert "sh -c 'tool \"$1\"' sh {record}" in str(error)
    assert not os.path.exists("RAN")


@pytest.mark.parametrize(
    ("command", "text"),
    [
        (["perl", "-ne", "print", "{record}"], "touch RAN |"),
        (["perl", "-e", "print <>", "--", "./{record}"], "a; touch RAN|"),
        (["perl", "-e", "print;", "{record}"], "-esystem('touch RAN')"),
        (["sh", "-c", 'r={record}; perl -e "print;" "$r"'], "-esystem('touch RAN')"),
        (["sed", "-n", "p", "{record}", "in.txt"], "--expression=e touch RAN"),
        (["python", "{record}"], "-copen('RAN','w')"),
        (["make", "SAMPLE={record}"], "$(shell touch RAN)"),
    ],
)
def test_an_argument_that_a_known_program_would_run_is_refused(command, text):
    options = CommandOptions(command=tuple(command))
    with pytest.raises(UsageError, match="could be executed"):
        text_placeholders.check(options, "record", [text])
    text_placeholders.check(options, "record", ["/data/a-b.txt"])


def test_a_record_is_not_lost_where_variables_are_not_passed_on():
    command = ["env", "-i", "sh", "-c", PRINT + "{record}"]
    assert printed(command, "chr1") == "chr1\n"
    write("in.txt", "two words\n")
    assert "GPUSHARD_RECORD" in cli("run -i in.txt --format lines --", *command, status=1)


def test_a_refused_record_stops_the_run():
    write("in.txt", "a\n$(touch RAN)\n")
    said = cli("run -i in.txt --format lines -o out -- sh -c", "eval echo {record}", status=2)
    assert "touch RAN" in said and not os.path.exists("RAN") and not os.path.exists("out")


@needs("jq")
@pytest.mark.parametrize("command", [["jq", "-c", "{record}"], ["sh", "-c", "jq -c '{record}'"]])
def test_a_filter_of_jq_keeps_its_braces(command):
    write("in.jsonl", '{"record":1,"x":2}\n{"record":3,"x":4}\n')
    cli("run -i in.jsonl -o out.jsonl --", *command)
    assert lines("out.jsonl") == ['{"record":1}', '{"record":3}']


def test_braces_can_be_kept_for_any_program():
    write("in.txt", "a\n")
    assert "warning" not in cli("run -i in.txt -o out --keep-braces -- sed s/a/{record}/")
    assert read("out") == "{record}\n"


@pytest.mark.parametrize("output", ["", "-o out"])
def test_a_run_whose_results_are_all_empty_says_so(output):
    write("in.txt", "a\nb\n")
    assert "all results are empty" in cli(f"run -i in.txt {output} -- true {{record}}")
    said = cli(f"run --restart {output} -- sh -c", "[ {record} = a ] || echo b")
    assert "empty" not in said
