"""The `select` command: filtering, sampling and ordering tasks, and writing them as a config."""
