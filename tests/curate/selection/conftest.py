import pytest

from kernel_curriculum import select
from tests.curate.samples import read_task_ids, write_records_file, write_source


class SelectRunner:
    """Runs `select` to write the config `selected`. `result` is the latest `SelectResult`."""

    def __init__(self, input_directory, output_directory):
        self._input_directory = input_directory
        self._output_directory = output_directory
        self.result = None

    def select_ids(self, rows, records=None, **options):
        """Select from `rows`, with `records` as the `verified` file, and return the new config's task ids."""
        if records is not None:
            options["verified"] = write_records_file(self._input_directory, records)
        source_path = write_source(self._input_directory, rows)
        self.result = select(source_path, "selected", folder=self._output_directory, replace=True, **options)
        return read_task_ids(self._output_directory, "selected")


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "output"


@pytest.fixture
def runner(tmp_path, output_directory):
    return SelectRunner(tmp_path, output_directory)
