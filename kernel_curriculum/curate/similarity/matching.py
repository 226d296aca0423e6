"""`Fingerprint`, and the search for programs that perform the same computation."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec import Struct


class Fingerprint(Struct, frozen=True, array_like=True, gc=False):
    """What a program computes. Two programs match if they share a key and have compatible qualifiers.

    Attributes:
        keys: Hashes of the computation, each of which ignores a different set of differences.
        qualifiers: Details that a program may leave unspecified, such as the rank of a batch normalization.
            Two sets are compatible if one contains the other.
        failure: Why the program could not be analyzed, or None. Such a program matches only a copy that
            differs in names, constants and comments, so a caller must not treat it as distinct in silence.
    """

    keys: tuple[str, ...]
    qualifiers: frozenset[str] = frozenset()
    failure: str | None = None


def find_matches(
    fingerprints: Sequence[Fingerprint], evaluation_fingerprints: Sequence[Fingerprint]
) -> list[int | None]:
    """Return, for each of `fingerprints`, the index of a match in `evaluation_fingerprints`, or None."""
    index = _FingerprintIndex(evaluation_fingerprints)
    return [next(index.iter_matches(fingerprint), None) for fingerprint in fingerprints]


def group_matches(fingerprints: Sequence[Fingerprint]) -> list[list[int]]:
    """Partition the indices of `fingerprints`, so that no two indices in different groups match.

    Each group is in ascending order, and the groups are ordered by their first index.
    """
    index = _FingerprintIndex(fingerprints)
    parents = list(range(len(fingerprints)))

    def find_root(member: int) -> int:
        while parents[member] != member:
            parents[member] = parents[parents[member]]
            member = parents[member]
        return member

    for member, fingerprint in enumerate(fingerprints):
        for match in index.iter_matches(fingerprint):
            parents[find_root(member)] = find_root(match)
    groups = defaultdict(list)
    for member in range(len(fingerprints)):
        groups[find_root(member)].append(member)
    return list(groups.values())


class _FingerprintIndex:
    """Stores the first index for each key and set of qualifiers, so a lookup takes constant time."""

    def __init__(self, fingerprints: Sequence[Fingerprint]) -> None:
        self._indices: dict[str, dict[frozenset[str], int]] = defaultdict(dict)
        for index, fingerprint in enumerate(fingerprints):
            for key in fingerprint.keys:
                self._indices[key].setdefault(fingerprint.qualifiers, index)

    def iter_matches(self, fingerprint: Fingerprint) -> Iterator[int]:
        for key in fingerprint.keys:
            for qualifiers, index in self._indices.get(key, {}).items():
                if qualifiers <= fingerprint.qualifiers or qualifiers >= fingerprint.qualifiers:
                    yield index
