"""List the tasks on which two runs of `kcur verify` disagree, such as runs with two seeds or with --isolate.

python -m scripts.compare_records SOURCE FIRST.jsonl SECOND.jsonl
"""

import argparse
from pathlib import Path

from kernel_curriculum.findings.record_store import read_records
from kernel_curriculum.findings.rules import evaluate_records
from kernel_curriculum.sources.reader import read_source


def summarize_assessment(assessment):
    return assessment.status, [finding.code for finding in assessment.defects]


def format_margins(assessment):
    """Format the margin of each trivial output, taking the minimum over the modes."""
    audit = assessment.record.audit
    if not audit or not audit.margins:
        return ""
    return " ".join(
        f"{name} {min(getattr(margins, name) for margins in audit.margins.values()):.2g}"
        for name in ("zeros", "best_constant_margin", "input")
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="the source that both runs verified")
    parser.add_argument("records", nargs=2, type=Path, help="the records files of the two runs")
    options = parser.parse_args()
    tasks = read_source(options.source).tasks
    runs = [evaluate_records(tasks, read_records(path)) for path in options.records]
    pairs = [(first, second) for first, second in zip(*runs, strict=True) if first.record and second.record]
    mismatches = [pair for pair in pairs if summarize_assessment(pair[0]) != summarize_assessment(pair[1])]
    for pair in mismatches:
        cells = (f"{summarize_assessment(assessment)} {format_margins(assessment)}" for assessment in pair)
        print(pair[0].task_id, *cells, sep=" | ")
    flipped_count = sum(bool(first.defects) != bool(second.defects) for first, second in pairs)
    print(
        f"{len(mismatches)} of the {len(pairs):,} tasks in both runs differ. "
        f"{flipped_count} are defective in only one run."
    )


if __name__ == "__main__":
    main()
