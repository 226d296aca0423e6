"""What every job needs to run a program: the device, per-job state and error classification."""
