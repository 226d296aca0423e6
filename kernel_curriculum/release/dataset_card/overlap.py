"""Detection of configs that share programs, and are therefore not a valid train and test split."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from ...utils.files import hash_bytes
from ...utils.text_format import format_count, format_truncated_list
from .markdown import format_config_names

_MAX_DISPLAYED_CONFIGS = 10


def describe_overlap(code_hashes: Mapping[str, list[str]]) -> Iterator[str]:
    """Yield a Markdown sentence for each overlap between configs.

    Args:
        code_hashes: The code hashes of each config, in task order.
    """
    groups = _group_permutations(code_hashes)
    identical_groups = []
    for group in (group for group in groups if len(group) > 1):
        if all(code_hashes[name] == code_hashes[group[0]] for name in group):
            identical_groups.append(group)
        else:
            yield (
                f"{format_config_names(group)} are reorderings of one another: "
                "they contain the same tasks in a different order."
            )
    for group in identical_groups:
        yield f"{format_config_names(group)} contain the same programs in the same order."
    # The first config of a group represents the group.
    shared_counts = _count_shared_programs({name: code_hashes[name] for name, *_ in groups})
    for name, counts in shared_counts.items():
        phrases = [f"{format_count(count, 'program')} with `{other}`" for other, count in counts.items()]
        yield f"`{name}` shares {format_truncated_list(phrases, _MAX_DISPLAYED_CONFIGS)}."


def _group_permutations(code_hashes: Mapping[str, list[str]]) -> list[list[str]]:
    """Group the names of the configs that contain the same programs, each the same number of times."""
    groups = defaultdict(list)
    for name, hashes in code_hashes.items():
        groups[hash_bytes("".join(sorted(hashes)).encode())].append(name)
    return list(groups.values())


def _count_shared_programs(code_hashes: Mapping[str, list[str]]) -> dict[str, dict[str, int]]:
    """Return the number of distinct programs that each config shares with each earlier config, if any."""
    configs_by_code: dict[str, tuple[str, ...]] = {}
    shared_counts = {}
    for name, hashes in code_hashes.items():
        counts: Counter[str] = Counter()
        current_config = (name,)  # One tuple for all programs that no earlier config contains.
        for code_sha256 in set(hashes):
            if previous_configs := configs_by_code.get(code_sha256, ()):
                counts.update(previous_configs)
            configs_by_code[code_sha256] = previous_configs + current_config
        if counts:
            shared_counts[name] = {other: counts[other] for other in code_hashes if other in counts}
    return shared_counts
