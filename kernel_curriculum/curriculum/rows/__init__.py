"""Reading, type inference and checks for the rows of a JSONL file."""
