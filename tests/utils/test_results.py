import json
import subprocess
import sys

import pytest

from kernel_curriculum import convert_to_dict, select
from tests.curate.samples import make_rows, write_source


def test_convert_to_dict_returns_same_document_as_json_option(tmp_path):
    source = write_source(tmp_path, make_rows(3))
    arguments = ["select", source, "--name", "main", "--count", "2", "--dir", tmp_path / "out", "--json"]
    command = [sys.executable, "-m", "kernel_curriculum", *arguments]
    select(source, "main", count=2, folder=tmp_path / "out")
    expected = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert convert_to_dict(select(source, "main", count=2, folder=tmp_path / "out")) == expected


def test_convert_to_dict_rejects_value_that_is_not_result():
    with pytest.raises(TypeError, match="got str"):
        convert_to_dict("x = 1")
