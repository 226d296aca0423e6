"""A library call changes no setting of the process, even while it runs."""

import gc

import kernel_curriculum as kc
from tests.curate.samples import make_rows
from tests.curricula import create_curriculum


def test_library_calls_never_change_garbage_collector(tmp_path, monkeypatch):
    calls = []
    for name in ("set_threshold", "disable", "freeze"):
        monkeypatch.setattr(gc, name, lambda *args, name=name: calls.append(name))
    directory = create_curriculum(tmp_path, main=make_rows(3))
    kc.select(directory, "subset", folder=directory, holdout=1)
    kc.diff(directory, kc.build(directory).output)
    kc.report(directory, tmp_path / "report.html")
    assert calls == []
