"""{record}: a command that is run once for each record."""

import os
import random
import subprocess
import sys

import pytest
from support.helpers import cli, job_status, lines, needs, read, write

ODD = ["a b", "$(touch made)", "`touch made`", "it's", '"', "*", "-n", "{output}", "a\\n", "é;"]
CUTS = pytest.mark.parametrize("cuts", ["", "--shard-records 3"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        ["printf", "<%s>\\n", "{record}"],
        ["sh", "-c", "printf '<%s>\\n' {record}"],
        ["sh", "-c", """# it's a comment\nprintf '%s\\n' "<{record}>" """],
        ["bash", "-c", "printf '%s\\n' '<{record}>'"],
        ["bash", "-c", """printf '%s\\n' "$(printf '<%s>' {record})" """],
    ],
)
def test_a_record_stays_one_word(command):
    write("in.txt", "\r\n".join(ODD))
    cli("run -i in.txt -o out.txt --format lines --", *command)
    assert lines("out.txt") == [f"<{record}>" for record in ODD] and not os.path.exists("made")
    assert job_status()["shards"]["total"] == len(ODD)


@CUTS
def test_results_have_any_length_and_lose_no_line_to_the_inputs_header(cuts):
    write("in.csv", "count\n2\n0\n3\n1\n")
    cli(f"run -i in.csv -o out.txt {cuts} -- seq {{record}}")
    assert read("out.txt").split() == list("121231")


@pytest.mark.slow
@CUTS
def test_headers_parts_and_folders(cuts):
    write("in.txt", "a\nb\nc\nd\n")
    cli(f"run -i in.txt -o out.txt {cuts} --output-header 1 -- printf top\\n%s\\n {{record}}")
    assert lines("out.txt") == ["top", *"abcd"]
    cli("merge -o parts/")
    assert [read(f"parts/{name}")[-2] for name in sorted(os.listdir("parts"))] == list("abcd")
    script = 'echo {record} | tee "$1/all" "$1/log" >"$1/{record}"'
    cli("run --restart -o out --join all -- sh -c", script, "sh", "{output_dir}")
    assert lines("out/all") == list("abcd") and read("out/c") == "c\n"
    assert len(os.listdir("out/by-shard")) == 4


@CUTS
def test_a_failure_names_its_record(cuts):
    write("in.txt", "a\nb\nc\n")
    assert "the record 'b'" in cli(f"run -i in.txt {cuts} -- test {{record}} != b", status=1)
    assert "without writing" in cli("run --restart -- true {record} {output}", status=1)


def test_a_folders_records_are_paths():
    write("in/a b", "1\n"), write("in/c", "2\n")
    cli("run -i in -o out.txt -- cat {record}")
    assert read("out.txt") == "1\n2\n"


@pytest.mark.parametrize("in_shell", [False, True])
def test_a_programs_own_variable_is_left_alone(in_shell):
    write("in.txt", "a\n")
    code = 'for record in open(0): print(f"<{record}", end="")'
    words = (
        ["sh", "-c", f"{sys.executable} -c '{code}'"] if in_shell else [sys.executable, "-c", code]
    )
    assert "left as it is" in cli("run -i in.txt -o out.txt --", *words)
    assert read("out.txt") == "<a\n"


@pytest.mark.slow
@needs("bcftools", "samtools")
@CUTS
def test_bcftools_over_regions_gives_one_vcf_that_it_can_index(cuts):
    def shell(script):
        return subprocess.run(script, shell=True, check=True, capture_output=True).stdout

    rng = random.Random(0)
    genome = {f"chr{n}": "".join(rng.choices("ACGT", k=400)) for n in (1, 2, 3)}
    write("ref.fa", "".join(f">{name}\n{bases}\n" for name, bases in genome.items()))
    sam = [f"@SQ\tSN:{name}\tLN:400\n" for name in genome]
    for name in ("chr1", "chr3"):
        for at in range(0, 350, 5):
            bases = genome[name][at : at + 50].replace("GA", "GC")
            sam.append(f"{name}{at}\t0\t{name}\t{at + 1}\t60\t50M\t*\t0\t0\t{bases}\t{'I' * 50}\n")
    write("in.sam", "".join(sam)), write("regions.txt", "chr1:1-200\nchr1:201-400\nchr2\nchr3\n")
    shell("samtools sort -o in.bam in.sam && samtools index in.bam && samtools faidx ref.fa")
    calling = "bcftools mpileup -B -Ou -f ref.fa %s in.bam | bcftools call -mv"
    cli(f"run -i regions.txt -o out.vcf.gz {cuts} -- sh -c", calling % "-r {record}")
    found = shell("bcftools index out.vcf.gz && bcftools view -H -r chr1,chr3 out.vcf.gz")
    assert found == shell(calling % "" + " | bcftools view -H") and found.count(b"\n") > 20


@CUTS
def test_a_header_that_each_run_writes_is_written_once(cuts):
    write("in.txt", "a\nb \nc\nd\n")
    cli(f"run -i in.txt -o out.tsv {cuts} -- printf gene\\tcount\\n%s\\t1\\n {{record}}")
    assert lines("out.tsv") == ["gene\tcount", *(f"{name}\t1" for name in "abcd")]
    cli("run --restart -o out.tsv -- printf same%.0s\\n {record}")
    assert lines("out.tsv") == ["same"] * 4


def test_one_word_above_numbers_is_taken_for_a_header_only_with_a_warning():
    write("in.txt", "4\n5\n6\n")
    said = cli("run -i in.txt -o out.txt -- sh -c", "echo PASS; seq $1", "sh", "{record}")
    assert "--keep-first-lines" in said and lines("out.txt").count("PASS") == 1
    cli("merge -o out.txt --keep-first-lines")
    assert lines("out.txt").count("PASS") == 3
