"""The metadata of a curriculum: its card, licenses, attributions and provenance."""
