"""Building a release from a curriculum, and validating a release before it is published."""
