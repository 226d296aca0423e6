import shutil

import pytest

from kernel_curriculum import add, build
from kernel_curriculum.curriculum.metadata.card import Attribution
from kernel_curriculum.curriculum.reader import open_curriculum
from kernel_curriculum.curriculum.writer import ConfigUpdate, write_configs
from tests.curricula import (
    CARD_YAML,
    capture_error,
    copy_starter_curriculum,
    create_curriculum,
    make_task_rows,
    write_card,
    write_input_file,
)

JSONL_ROW = b'{"_task_id": "a", "code": "x"}\n'
OTHER_SOURCE = Attribution(title="Other source", authors=["One", "Two"], license="mit", revision="abc")


def get_source_titles(directory, config):
    return [
        attribution and attribution.title
        for attribution in open_curriculum(directory).get_attributions(config)
    ]


def add_card_source(directory, config):
    source = f"  - {{title: User source, authors: Me, license: mit, configs: [{config}]}}\n"
    card = (directory / "dataset_card/card.yaml").read_text()
    write_card(directory, card.replace("changes:", source + "changes:"))


def test_single_card_source_applies_to_every_config(tmp_path):
    directory = create_curriculum(tmp_path)
    add(write_input_file(tmp_path, "more", make_task_rows()), directory)
    assert get_source_titles(directory, "more") == ["Test source"]


def test_build_requires_explicit_configs_when_card_has_multiple_sources(tmp_path):
    directory = create_curriculum(tmp_path, main=make_task_rows(), more=make_task_rows())
    add_card_source(directory, "more")
    [problem] = capture_error(build, directory).problems
    assert "configs: [main]" in problem.remedy


@pytest.mark.parametrize("config", ["custom", "starter_l2"])
def test_starter_attribution_does_not_apply_to_user_tasks(tmp_path, config):
    directory = copy_starter_curriculum(tmp_path)
    add_result = add(write_input_file(tmp_path, config, make_task_rows()), directory, replace=True)
    assert list(capture_error(build, directory).problems) == add_result.before_build
    add_card_source(directory, config)
    build(directory)
    assert get_source_titles(directory, config) == ["User source"]
    assert get_source_titles(directory, "starter_l1") == ["kernel-curriculum starter tasks"]


def test_user_attribution_does_not_apply_to_starter_tasks(tmp_path):
    directory = copy_starter_curriculum(tmp_path)
    write_card(directory, CARD_YAML)
    assert "starter_l1" in str(capture_error(build, directory))


def test_inferred_source_applies_only_to_existing_configs(tmp_path, test_data):
    directory = shutil.copytree(test_data / "v1_release", tmp_path / "v1", copy_function=shutil.copyfile)
    add(write_input_file(tmp_path, "custom", make_task_rows()), directory)
    assert get_source_titles(directory, "custom") == [None]
    assert get_source_titles(directory, "lvl2_seed42") == ["BytedTsinghua-SIA/CUDA-Agent-Ops-6K"]


def test_inherited_attribution_includes_earlier_changes(tmp_path):
    attributions = open_curriculum(create_curriculum(tmp_path)).get_attributions("main")
    write_configs(tmp_path / "selected", {"selected": ConfigUpdate(JSONL_ROW, attributions=attributions * 2)})
    readme = (build(tmp_path / "selected").output / "README.md").read_text()
    assert readme.count("[Test source](https://example.org/tasks), by Its authors") == 1
    assert "Some were chosen." in readme


def test_manifest_attribution_overrides_default_source(tmp_path):
    directory = create_curriculum(tmp_path)
    write_configs(
        directory,
        {
            "selected": ConfigUpdate(JSONL_ROW, attributions=[OTHER_SOURCE]),
            "mixed": ConfigUpdate(JSONL_ROW, attributions=[OTHER_SOURCE, None]),
        },
    )
    add(write_input_file(tmp_path, "later", make_task_rows()), directory)
    assert [get_source_titles(directory, config) for config in ("main", "selected", "mixed", "later")] == [
        ["Test source"],
        ["Other source"],
        ["Other source", None],
        [None],
    ]


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_message"),
    [
        ("authors: Its authors", "authors: ' '", "lacks its authors"),
        ("authors: Its authors", "author: Its authors", "unknown field `author`"),
        ("license: cc-by-4.0\nsources", "license: ccby-4.0\nsources", "such as cc-by-4.0"),
        ("https://example.org/tasks", "/home/me/tasks.jsonl", "not an HTTP or HTTPS URL"),
        ("changes:", "notes: {mian: text}\nchanges:", "no config named 'mian'"),
        ("changes:", "license: mit\nchanges:", "card.yaml:9: YAML: the key 'license' is duplicated"),
        ("Test tasks", "Tasks: a test", "card.yaml:1"),
        ("Test tasks", '"\\ud800"', "lone surrogate"),
        ("[Some were chosen.]", "[&a x, *a]", "aliases"),
        (CARD_YAML, "pretty_name: x\nlicense: mit\n", "no source is named"),
    ],
)
def test_build_rejects_invalid_or_incomplete_card(tmp_path, old_text, new_text, expected_message):
    directory = create_curriculum(tmp_path, CARD_YAML.replace(old_text, new_text))
    assert expected_message in str(capture_error(build, directory))
    assert not (directory / "release").exists()


@pytest.mark.parametrize("revision", ["0123456", "12e4567", "2024-01-02", "no"])
def test_parse_card_reads_revision_as_string(tmp_path, revision):
    directory = create_curriculum(tmp_path, CARD_YAML.replace("null", revision))
    assert open_curriculum(directory).get_attributions("main")[0].revision == revision
