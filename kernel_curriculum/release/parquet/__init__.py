"""The Parquet files of a release: one for each config, plus `task_index` and `verification`."""
