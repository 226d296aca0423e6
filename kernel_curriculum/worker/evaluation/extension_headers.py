"""Small replacements for torch's headers, and the test of whether they caused a compile error.

`load_inline` spends nearly all of its time parsing `torch/extension.h`, which declares every ATen operator
and the entire C++ frontend; nvcc parses it three times. A stub declares the tensor class and only what the
source names.
"""

import os
import re
import subprocess
from functools import cache
from pathlib import Path
from sysconfig import get_path

import torch

_INCLUDE_DIRECTORY = Path(torch.__file__).parent / "include"
_API_DIRECTORY = _INCLUDE_DIRECTORY / "torch/csrc/api/include"
_STUBBED_HEADERS = ("torch/extension.h", "torch/torch.h", "torch/all.h", "torch/types.h", "ATen/ATen.h")
_CORE_HEADERS = ("ATen/core/Tensor.h", "ATen/core/Reduction.h", "ATen/Dispatch.h", "ATen/TensorOperators.h")
_BINDING_HEADERS = ("torch/csrc/utils/pybind.h", "torch/csrc/Exceptions.h")
_HEADERS_BY_PATTERN = {
    r"DeviceGuard|device_of|ListRef": ("ATen/DeviceGuard.h",),
    r"globalContext|manual_seed": ("ATen/Context.h",),
    r"indexing|\.index(_put_)?\s*\(": ("ATen/TensorIndexing.h",),
    r"GradMode|NoGradGuard": ("ATen/core/grad_mode.h",),
    r"\bmap\s*<": ("map",),
    r"TORCH_LIBRARY": ("torch/library.h",),
    r"PYBIND11_MODULE": _BINDING_HEADERS,
    r"\bcout\b|\bcerr\b": ("iostream", "ATen/Formatting.h"),
}
# A call of a function that is not a method, without the suffixes of an operator's variants.
_FUNCTION_CALL_PATTERN = re.compile(r"(?<![\w.>])(\w+?)(?:_|_out|_outf|_symint)?\s*\(")
# Every operator's header includes the same large headers, which it does not use.
_UNUSED_INCLUDE_PATTERN = re.compile(r"#include <ATen/(Context|DeviceGuard|TensorUtils|TracerMode)\.h>")

_LOCATION_PATTERN = re.compile(
    r"^(?P<path>\S+?)[:(](?P<line>\d+)\)?(:\d+)?: error( #\S+)?: (?P<text>.*)", re.M
)
_MISSING_NAME_PATTERN = re.compile(
    r"is undefined|not declared|not been declared|has no member|not a member|does not name|is not a template"
)
_QUOTED_NAME_PATTERN = re.compile(r"""['"\u2018](\w+)['"\u2019]""")
_LIBRARY_NAME_PATTERN = re.compile(
    r"\b(at|c10|caffe2|py|pybind11|std|torch)\b|\b(AT|C10|PYBIND11|TORCH)_|Tensor|incomplete"
)
_CONTEXT_LINE_COUNT = 3


def get_binding_prelude() -> str:
    """Return the part of a C++ stub that is the same for every source, and can be precompiled."""
    return _format_includes([*_CORE_HEADERS, *_BINDING_HEADERS])


def write_stub_headers(directory: Path, source: str, *, for_nvcc: bool) -> None:
    """Write the headers that replace torch's when `directory` is first in the include path of `source`."""
    called_names = {"empty_like", *_FUNCTION_CALL_PATTERN.findall(source)}  # TensorOperators.h calls it.
    operator_texts = {
        header: _UNUSED_INCLUDE_PATTERN.sub("", (_INCLUDE_DIRECTORY / header).read_text())
        for header in sorted(f"ATen/ops/{name}.h" for name in called_names)
        if os.path.exists(_INCLUDE_DIRECTORY / header)  # noqa: PTH110 (`Path.exists` raises for long names.)
    }
    headers = [*_CORE_HEADERS, *([] if for_nvcc else _BINDING_HEADERS)]
    for pattern, optional_headers in _HEADERS_BY_PATTERN.items():
        if any(re.search(pattern, text) for text in (source, *operator_texts.values())):
            headers += optional_headers
    # Copy the installed torch's definitions of aliases such as `torch::kFloat32`.
    types_header = (_API_DIRECTORY / "torch/types.h").read_text()
    aliases = types_header[types_header.index("namespace torch {") : types_header.rindex("}") + 1]
    texts_by_header = dict.fromkeys(_STUBBED_HEADERS, "#include <kcur_stub.h>\n")
    texts_by_header["kcur_stub.h"] = (
        f"#pragma once\n{_format_includes([*headers, *operator_texts])}{aliases}\n"
    )
    if for_nvcc:  # The precompiled header of a C++ source contains the real operator headers.
        texts_by_header |= operator_texts
    for header, text in texts_by_header.items():
        (directory / header).parent.mkdir(parents=True, exist_ok=True)
        (directory / header).write_text(text)


def may_be_caused_by_stub(build_log: str, source_path: Path) -> bool:
    """Return False only if the first error in `build_log` would also occur with torch's real headers."""
    errors = _LOCATION_PATTERN.finditer(build_log)
    if (error := next(errors, None)) is None:
        return not re.search(r"^ptxas|fatal error: \S+: No such file|^nvcc fatal", build_log, re.M)
    if Path(error["path"]).name != source_path.name:
        return True
    if _MISSING_NAME_PATTERN.search(error["text"]):
        # The message can also quote a namespace or a class, or suggest a similar name, which all exist.
        names = _QUOTED_NAME_PATTERN.findall(error["text"])
        declared_names = _get_real_header_names()
        return not declared_names or declared_names.issuperset(names)
    # An unknown macro or type can cause an error in the following lines.
    line_number = int(error["line"])
    lines = source_path.read_text().split("\n")[max(0, line_number - _CONTEXT_LINE_COUNT) : line_number]
    next_error = next(errors, None)
    diagnostic = build_log[error.start("text") : next_error.start() if next_error else None]
    code_lines = [line for line in lines if not line.startswith("#include")]
    return bool(
        _LIBRARY_NAME_PATTERN.search("\n".join([diagnostic.replace(str(source_path), ""), *code_lines]))
    )


def _format_includes(headers: list[str]) -> str:
    # Without this macro, several of torch's headers declare every operator.
    return "#define AT_PER_OPERATOR_HEADERS\n" + "".join(f"#include <{header}>\n" for header in headers)


@cache
def _get_real_header_names() -> set[str]:
    """Return every identifier and macro in the real header, or an empty set if it cannot be preprocessed."""
    directories = (_INCLUDE_DIRECTORY, _API_DIRECTORY, get_path("include", scheme="posix_prefix"))
    command = [os.environ.get("CXX", "c++"), "-E", "-dD", "-P", "-std=c++20", "-x", "c++", "-"]
    process = subprocess.run(
        [*command, *(f"-I{directory}" for directory in directories)],
        input="#include <torch/extension.h>",
        capture_output=True,
        text=True,
        errors="replace",
    )
    return set() if process.returncode else set(re.findall(r"\w+", process.stdout))
