import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import REPOSITORY_ROOT


def test_constraints_pin_every_dependency_to_allowed_public_version():
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    lines = (
        line.partition(" ")[0] for line in (REPOSITORY_ROOT / "constraints.txt").read_text().splitlines()
    )
    pinned_versions = dict(line.split("==") for line in lines if line != "#")
    assert not [version for version in pinned_versions.values() if "+" in version]
    for group in (project["dependencies"], *project["optional-dependencies"].values()):
        for requirement in map(Requirement, group):
            name = canonicalize_name(requirement.name)
            assert name in pinned_versions, "Run the command at the top of constraints.txt"
            assert pinned_versions[name] in requirement.specifier
