"""Starts sandboxed worker processes, schedules jobs on them, and recovers from their failures."""
