"""Publish, download and load. No other package sends requests to the Hugging Face Hub."""
