"""The jobs of `verify`: auditing and timing a reference program."""
