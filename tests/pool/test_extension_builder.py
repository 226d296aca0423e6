"""These extensions include no header of torch, so that each build takes about a second."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from kernel_curriculum import UnavailableError
from kernel_curriculum.grading.extension_cache import ExtensionCache, get_cache_directory
from kernel_curriculum.ipc.jobs import CompiledExtension, CompileJob
from kernel_curriculum.pool import extension_builder
from kernel_curriculum.pool.sandbox_policy import _iter_public_paths
from tests.pool.programs import wait_until


def make_compile_job(source="int answer = 42;", **fields):
    return CompileJob("plain", (source,), no_implicit_headers=True, **fields)


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("KCUR_CACHE", str(tmp_path))
    monkeypatch.setattr(extension_builder, "_CPP_CHECK_JOB", make_compile_job("int check;"))
    return ExtensionCache()


@pytest.mark.parametrize(
    ("statement", "is_compiled_again"),
    [("auto x = at::relu;", True), ("int x = no_such_name;", False), ("int x = (1 + ;", False)],
)
def test_build_uses_real_headers_only_when_stub_may_cause_error(pool, cache, statement, is_compiled_again):
    result = cache.get_or_compile(
        pool, make_compile_job(f"#if __has_include(<kcur_stub.h>)\n{statement}\n#endif")
    )
    assert isinstance(result, CompiledExtension) == is_compiled_again
    if not is_compiled_again:
        assert (result.status, result.failure.message[:11]) == ("invalid", "main.cpp:2:")


def test_cache_rebuilds_damaged_entry(pool, cache):
    library = cache.get_or_compile(pool, make_compile_job()).library
    (entry_path,) = get_cache_directory().iterdir()
    entry = entry_path.read_bytes()
    assert cache._read_entry(entry_path.name).library == library
    for damaged_entry in (b"", entry[:-1], entry[:999] + bytes([entry[999] ^ 1]) + entry[1000:]):
        entry_path.write_bytes(damaged_entry)
        assert cache._read_entry(entry_path.name) is None
    assert cache.get_or_compile(pool, make_compile_job()).library == library
    assert entry_path.read_bytes() == entry


def test_build_raises_and_is_not_cached_when_linker_is_outside_sandbox(pool, cache, monkeypatch):
    linker_paths = {Path(shutil.which("ld")).resolve()}
    roots = map(Path, pool.fork_server.readable_paths)
    with monkeypatch.context() as patch, pytest.raises(UnavailableError, match="Permission denied"):
        paths = [str(path) for root in roots for path in _iter_public_paths(root, linker_paths)]
        patch.setattr(pool.fork_server, "readable_paths", paths)
        cache.get_or_compile(pool, make_compile_job())
    assert isinstance(cache.get_or_compile(pool, make_compile_job()), CompiledExtension)


def test_build_raises_when_error_in_header_also_breaks_correct_kernel(pool, cache, monkeypatch):
    job = make_compile_job('#line 1 "host_config.h"\n#error unsupported GNU version')
    monkeypatch.setattr(extension_builder, "_CPP_CHECK_JOB", job)
    with pytest.raises(UnavailableError, match="unsupported GNU version"):
        cache.get_or_compile(pool, job)


def test_build_blames_job_when_its_flags_break_linker(pool, cache):
    result = cache.get_or_compile(pool, make_compile_job(ldflags=("-lno_such_library",)))
    assert "cannot find -lno_such_library" in result.failure.message


def test_build_raises_when_correct_library_cannot_be_loaded(pool, cache, monkeypatch):
    job = make_compile_job("extern int missing; int* pointer = &missing;")
    monkeypatch.setattr(extension_builder, "_CPP_CHECK_JOB", job)
    with pytest.raises(UnavailableError, match="undefined symbol: missing"):
        cache.get_or_compile(pool, job)
    assert not list(get_cache_directory().glob("*"))


def test_build_is_repeated_when_compiler_is_killed(pool, cache):
    def find_compiler():
        descendants = psutil.Process(pool.fork_server._server._process.pid).children(recursive=True)
        return next(
            (process for process in descendants if process.as_dict(["name"])["name"] == "cc1plus"), None
        )

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(
            cache.get_or_compile, pool, make_compile_job("#include <vector>\n#include <string>")
        )
        wait_until(find_compiler).kill()
        assert isinstance(future.result(), CompiledExtension)
