"""The `kcur build` command."""

from pathlib import Path

import click

from ..curriculum.layout import RELEASE_DIRECTORY
from .options import PATH_TYPE, drop_unset_options, json_option
from .output import print_config_table, print_json, print_line, show_progress


@click.command("build")
@click.argument("directory", metavar="[DIR]", required=False, type=PATH_TYPE)
@click.option("--source-dir", metavar="DIR", type=PATH_TYPE, help="An alternative way to pass DIR.")
@click.option(
    "-o",
    "--output",
    "--output-dir",
    metavar="OUT",
    type=PATH_TYPE,
    help=f"The directory to write the release to.  [default: DIR/{RELEASE_DIRECTORY}]",
)
@json_option
def command(directory: Path | None, source_dir: Path | None, output: Path | None, as_json: bool) -> None:
    """Validate the curriculum in DIR, then build a release that `kcur publish` can upload.

    DIR defaults to the current directory. A release contains the original JSONL files, Parquet files with the
    same rows, a dataset card and a manifest. It is written atomically, and never replaces a directory that
    contains files that this command did not write.

    \b
    Example:
      kcur build my-tasks -o /data/my-release
    """
    if directory and source_dir and directory != source_dir:
        raise click.UsageError(
            f"DIR is {directory}, but --source-dir is {source_dir}. Pass only one of them."
        )
    from .. import build

    with show_progress() as progress:
        result = build(**drop_unset_options(folder=directory or source_dir), output=output, progress=progress)
    if as_json:
        print_json(result)
        return
    if verification_counts := list((result.verification or {}).values()):
        print_config_table(
            result.configs,
            ran=[counts.statuses.get("ok", 0) for counts in verification_counts],
            sound=[counts.sound for counts in verification_counts],
            defective=[counts.defective for counts in verification_counts],
        )
    else:
        print_config_table(result.configs)
    print_line(f"Built {result.output}. Generated configs: {', '.join(result.derived_configs)}.")
    if not verification_counts:
        print_line(
            "The dataset card says that the tasks are not verified. Run `kcur verify --gpu` to verify them.",
            err=True,
        )
    for note in result.notes:
        print_line(note, err=True)
