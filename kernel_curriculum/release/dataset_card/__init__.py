"""The dataset card, which is the `README.md` of a release."""
