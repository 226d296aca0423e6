from tests.fake_hub import hub  # noqa: F401
