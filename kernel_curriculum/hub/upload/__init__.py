"""The steps of `publish`: scan a release, plan its commit, create the commit and verify it."""
