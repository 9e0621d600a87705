"""SAM, BAM and VCF, with the field's own tools as workers and as judges."""

import random
import subprocess
from pathlib import Path

import pytest
from support.helpers import JOB, cli, job_status, lines, needs, python, read, sh, write

pytestmark = needs("samtools", "bcftools", "minimap2")
TAGS = "MM:Z:C+m,0,1;\tML:B:C,200,3\tXF:f:0.25\tXB:B:f,1.5,-2\tRG:Z:run"


def tool(line):
    return subprocess.run(line, shell=True, check=True, capture_output=True, text=True).stdout


def records(name):
    tool(f"samtools quickcheck -u {name}")
    return tool(f"samtools view {name}").splitlines()


def header(name):
    return tool(f"samtools view -H --no-PG {name}").splitlines()


def alignment(name, contig="chr1", position=1, flag=0, bases="ACCC"):
    return f"{name}\t{flag}\t{contig}\t{position}\t60\t{len(bases)}M\t*\t0\t0\t{bases}\t*\t{TAGS}\n"


def sam(name, body, contigs=("chr1", "chr2"), order="unknown"):
    top = f"@HD\tVN:1.6\tSO:{order}\n" + "".join(f"@SQ\tSN:{c}\tLN:99999\n" for c in contigs)
    write(f"{name}.sam", top + "@RG\tID:run\tSM:a\n" + "".join(body))
    tool(f"samtools view -b --no-PG -o {name}.bam {name}.sam")


@pytest.fixture
def reads():
    """A genome with a repeat, so that some reads have secondary alignments, and pairs from it."""
    rng = random.Random(0)
    repeat, other = ("".join(rng.choices("ACGT", k=size)) for size in (1000, 3000))
    genome = {"chr1": other[:1500] + repeat, "chr2": repeat + other[1500:]}
    write("ref.fa", "".join(f">{name}\n{bases}\n" for name, bases in genome.items()))
    pairs = []
    for number in range(300):
        piece = genome[rng.choice(list(genome))][(at := rng.randrange(2100)) : at + 400]
        piece = "".join("A" if (at + n) % 97 == 0 else base for n, base in enumerate(piece))
        mates = piece[:150], piece[::-1][:150].translate(str.maketrans("ACGT", "TGCA"))
        pairs += [f"@r{number}/{n}\n{bases}\n+\n{'I' * 150}\n" for n, bases in enumerate(mates, 1)]
    write("reads.fq", "".join(pairs))


@pytest.mark.slow
def test_minimap2_samtools_and_bcftools_give_the_records_of_one_run(reads):
    minimap2 = "minimap2 -ax sr --secondary=yes ref.fa"
    tool(f"{minimap2} reads.fq >whole.sam")
    cli(f"run -i reads.fq --shards 7 -o out.bam -- {minimap2} {{input}}")
    cli("merge -o out.sam")
    assert records("out.bam") == records("out.sam") == records("whole.sam")
    assert len(records("out.bam")) > 600
    assert [line[:3] for line in header("out.bam")].count("@PG") == 1

    tool("samtools sort -o sorted.bam whole.sam; samtools faidx ref.fa")
    cli("run --job calmd -i sorted.bam --shards 5 -o calmd.bam -- samtools calmd -b {input} ref.fa")
    tool("samtools calmd -b sorted.bam ref.fa >once.bam; samtools index calmd.bam")
    assert records("calmd.bam") == records("once.bam")
    assert "SO:coordinate" in header("calmd.bam")[0]

    tool("bcftools mpileup -f ref.fa sorted.bam | bcftools call -m -Oz -o calls.vcf.gz")
    cli(
        "run --job vcf -i calls.vcf.gz --expect any -o kept.vcf.gz -- bcftools view -v snps {input}"
    )
    tool("bcftools index kept.vcf.gz")
    assert (
        tool("bcftools view -H kept.vcf.gz") == tool("bcftools view -H -v snps calls.vcf.gz") != ""
    )


@pytest.mark.slow
@pytest.mark.parametrize("size", [40, 4000])
@pytest.mark.parametrize("form", ["bam", "sam"])
def test_tags_are_intact_and_a_read_stays_in_one_shard(form, size):
    rng = random.Random(0)
    bases = ["CCC" + "".join(rng.choices("ACGT", k=900)) for _ in range(50)]
    sam(
        "in",
        [
            alignment(f"r{n // 3}", flag=256 * bool(n % 3), bases=rng.choice(bases))
            for n in range(size)
        ],
    )
    script = ("--", "sh", "-c", 'samtools view -b "$0" | tee copy$1.bam')
    cli(f"run -i in.{form} --shards 3 -o out.bam", *script, "{input}", "{shard}")
    assert records("out.bam") == records("in.bam")
    assert [len(records(f"copy{shard}.bam")) % 3 for shard in range(2)] == [0, 0]
    cli("run --restart -o lines.bam", *python("[line + '\\tXN:i:1' for line in b]"))
    assert records("lines.bam") == [f"{line}\tXN:i:1" for line in records("in.bam")]
    assert header("lines.bam") == header("in.bam")


def test_alignments_are_counted_by_read():
    sam("in", [alignment(f"r{n // 2}", flag=256 * (n % 2)) for n in range(12)])
    run = "run -i in.bam --shards 2 --retries 0 --restart -o"
    cli(f"{run} primary.bam -- samtools view -b -F 256")
    cli(f"{run} reads.fq -- samtools fastq")
    assert len(records("primary.bam")) == 6 and len(lines("reads.fq")) == 24
    said = cli(f"{run} out.bam -- samtools view -b -e", 'qname != "r1"', status=1)
    assert "alignments of 2 reads for 3 reads" in said
    assert "cut off" in cli(f"{run} out.bam -- head -c -28", status=1)


@pytest.mark.parametrize("form", ["bam", "sam"])
def test_contigs_and_read_groups_are_united(form):
    (
        sam("a", [alignment("x", "chr1")], ["chr1"]),
        sam("b", [alignment("y", "chr2")], ["chr2", "chr1"]),
    )
    cli(f"run -i a.{form} -i b.{form} -o out.bam -- cat"), cli("merge -o out.sam.gz")
    assert records("out.bam") == records("out.sam.gz") == records("a.bam") + records("b.bam")
    assert [line[:3] for line in header("out.bam")] == ["@HD", "@SQ", "@SQ", "@RG"]


def test_a_true_conflict_is_shown_and_needs_no_recomputing():
    sam("in", [alignment(f"r{n}") for n in range(8)])
    said = cli("run -i in.sam --shards 8 -o out.sam", *sh("sed s/SM:a/SM:s$1/"), status=1)
    assert (
        "SM:s1" in said and "SM:s0" in said and "--first-header" in said and "--restart" not in said
    )
    assert job_status()["shards"]["done"] == 2
    assert "Resuming: 2 of" in cli("run -o out.sam --first-header")
    assert len(records("out.sam")) == 8 and read("out.sam").count("@RG") == 1


@pytest.mark.slow
@pytest.mark.parametrize(("flag", "order"), [("", "coordinate"), ("-n", "queryname")])
@pytest.mark.parametrize("step", [1, -1])
def test_an_order_is_claimed_only_if_the_whole_has_it(flag, order, step):
    sam("in", [alignment(f"r{n}", f"chr{1 + n // 9}", n) for n in range(1, 18)][::step])
    cli(f"run -i in.bam --shards 3 -o out.bam -- samtools sort {flag}")
    assert f"SO:{order if step == 1 else 'unsorted'}" in header("out.bam")[0]


def test_a_contig_that_no_header_has_is_not_quietly_unmapped():
    sam("in", [alignment("r")])
    said = cli(
        "run -i in.bam -o out.bam", *python("[x.replace('chr1', 'chrZ') for x in b]"), status=2
    )
    assert "no header has the contig chrZ" in said and not Path("out.bam").exists()


VCF = """
    printf '##fileformat=VCFv4.2\\n##fileDate=%s\\n##contig=<ID=%s>\\n' $1 "$(cat)"
    printf '##INFO=<ID=DP,Number=1,Type=%s,Description="a, Type=b">\\n' "${TYPE:-Integer}"
    printf '#CHROM\\tPOS\\tID\\tREF\\tALT\\tQUAL\\tFILTER\\tINFO\\n'
    printf 'chr%s\\t5\\t.\\tA\\tG\\t.\\t.\\tDP=1\\n' $1
"""


def test_vcf_from_a_list_of_regions():
    write("regions.txt", "chr0\nchr1\nchr2\n")
    cli("run -i regions.txt -o out.vcf.gz", *sh(VCF))
    tool("bcftools index out.vcf.gz")
    whole = tool("zcat out.vcf.gz")
    assert [whole.count(word) for word in ("##contig", "##fileDate", "##INFO", "#CHROM")] == [
        3,
        1,
        1,
        1,
    ]
    assert tool("bcftools query -f '%CHROM ' out.vcf.gz") == "chr0 chr1 chr2 "
    assert "needs BAM" in cli("merge -o out.bam", status=2)
    said = cli("run --restart -o other.vcf", *sh(f"[ $1 = 1 ] && TYPE=Float\n{VCF}"), status=1)
    assert "Type=Float" in said and "Type=Integer" in said


def test_cram_is_never_joined_but_can_be_kept_in_parts():
    sam("in", [alignment(f"r{n}") for n in range(4)])
    command = "-- samtools view -O cram,no_ref"
    assert "cannot join results into CRAM" in cli(f"run -i in.bam -o out.cram {command}", status=2)
    assert not list(JOB.glob("results/*/*"))
    assert "-o FOLDER/" in cli(f"run --expect nonempty -o out.bam {command}", status=2)
    cli("run -o parts/")
    parts = sorted(Path("parts").iterdir())
    assert [part.name for part in parts] == [f"part-00000{n}.cram" for n in range(4)]
    assert [records(part)[0][:2] for part in parts] == ["r0", "r1", "r2", "r3"]
    assert "samtools view -b" in cli("split --job other", parts[0], status=2)
