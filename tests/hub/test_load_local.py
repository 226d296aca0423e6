"""`load` on a release directory."""

import pytest

from kernel_curriculum import KcurError, UsageError, add, build, load
from tests.curate.samples import make_rows, write_complete_card, write_source


@pytest.fixture
def release(tmp_path):
    add(write_source(tmp_path, make_rows(3), "main"), folder=tmp_path / "curriculum")
    write_complete_card(tmp_path / "curriculum")
    return build(tmp_path / "curriculum").output


def test_load_returns_rows_of_local_release(release):
    assert load(release, "main").to_list() == load(str(release), "main").to_list() == make_rows(3)
    assert len(load(release, "task_index")) == 3


def test_load_names_cause_for_invalid_local_release(release):
    with pytest.raises(KcurError, match="Run `kcur build`"):
        load(release.parent, "main")
    with pytest.raises(KcurError, match="pass `revision` to load a Hub repo"):
        load("ada/tasks", "main")
    with pytest.raises(UsageError, match="Omit `revision`"):
        load(release, "main", revision="0" * 40)
    parquet_path = release / "data/main/train.parquet"
    parquet_path.write_bytes((release / "data/task_index/train.parquet").read_bytes())
    with pytest.raises(KcurError, match="differs from the manifest"):
        load(release, "main")
    parquet_path.unlink()
    with pytest.raises(KcurError, match="is missing"):
        load(release, "main")
