import ast
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_curriculum.grading.replies import extract_code, get_reply_text

IMPORTS = "import torch\nimport torch.nn.functional as F\n"
KERNEL = "def launch(x):\n    return F.silu(x)\n"
MODEL = "class ModelNew(torch.nn.Module):\n    def forward(self, x):\n        return launch(x)\n"
PROGRAM = f"{IMPORTS}\n{KERNEL}\n{MODEL}"
DRAFT = PROGRAM.replace("silu", "relu")
USAGE = "import torch\nprint(ModelNew()(torch.ones(3)))\n"


def make_block(code, label="python", fence="```"):
    return f"{fence}{label}\n{code}{fence}\n"


REPLIES = {
    "only code": PROGRAM,
    "byte order mark": "\ufeff" + make_block(PROGRAM),
    "CRLF": f"Code:\n{make_block(PROGRAM)}".replace("\n", "\r\n"),
    "list item": "1. Fuse it:\n\n" + textwrap.indent(make_block(PROGRAM), "   "),
    "nested list item": "- Steps\n  10. Fuse it:\n" + textwrap.indent(make_block(PROGRAM), " " * 6),
    "fence on the list marker's line": "- " + textwrap.indent(make_block(PROGRAM), "  ").lstrip(),
    "block quote": textwrap.indent(make_block(PROGRAM), "> ", lambda line: True),
    "indented fence": "Code:\n\n" + textwrap.indent(make_block(PROGRAM), "    ") + "\nDone.",
    "indented code block": "Here it is:\n\n" + textwrap.indent(PROGRAM, "    ") + "\nDone.",
    "tildes": make_block(PROGRAM, fence="~~~"),
    "four backticks": make_block(PROGRAM, fence="````"),
    "label with attributes": make_block(PROGRAM, 'Python title="model.py"'),
    "no label": make_block(PROGRAM, ""),
    "label of another language": make_block(PROGRAM, "cuda"),
    "tag on the previous line": f"<answer>\n{make_block(PROGRAM)}</answer>",
    "tags on the fences' lines": f"{make_block(DRAFT)}<answer>{make_block(PROGRAM).strip()}</answer>",
    "tags without a fence": f"It is fused.\n<answer><code>\n{PROGRAM}</code></answer>",
    "fence after reasoning": f"<think>{make_block(DRAFT)}</think>{make_block(PROGRAM)}",
    "fence after text": f"It's fused.\nHere's the code: {make_block(PROGRAM)}",
    "fence after code": make_block(DRAFT.strip()) + "Better:\n" + make_block(PROGRAM.strip()) + "Done.",
    "end token after fence": make_block(PROGRAM).strip() + "<|im_end|>",
    "unclosed fence": f"```python\n{PROGRAM}",
    "opening fence in the prompt": f"{PROGRAM}```\nThis fuses both operators.",
    "stray fence": f"I put the code in ```\n\n{make_block(PROGRAM)}",
    "Markdown block": make_block(f"Here it is.\n{make_block(PROGRAM)}", "markdown", "````"),
    "draft before": make_block(DRAFT) + "Better:\n" + make_block(PROGRAM),
    "usage after": make_block(PROGRAM) + make_block(f"from solution import ModelNew\n{USAGE}"),
    "traceback after": make_block(PROGRAM) + make_block("class ModelNew is OK: 3 tests\n", "text"),
    "other languages": make_block("int x;\n", "cpp") + make_block(PROGRAM) + make_block("ls\n", "sh"),
    "separate blocks": "Then:\n".join(map(make_block, [IMPORTS, KERNEL, MODEL, USAGE])),
    "corrected kernel": "".join(map(make_block, [IMPORTS, KERNEL.replace("silu", "relu"), KERNEL, MODEL])),
}


@pytest.mark.parametrize("reply", REPLIES.values(), ids=REPLIES)
def test_extract_code_returns_program(reply):
    assert ast.dump(ast.parse(extract_code(reply))) == ast.dump(ast.parse(PROGRAM))


def test_extract_code_includes_kernel_block_after_class():
    reply = "".join(map(make_block, [IMPORTS + MODEL, f"launch = None\n{USAGE}", KERNEL]))
    assert extract_code(reply) == f"{IMPORTS}{MODEL}\n{KERNEL}"


@pytest.mark.parametrize("template", ["{}", make_block("{}")])
def test_extract_code_preserves_fences_in_strings_and_comments(template):
    docstring = '    """Usage:\n    ```python\n    ModelNew()\n    ```\n    """\n    # ```\n'
    code = PROGRAM.replace("    def forward", f"{docstring}    def forward")
    assert extract_code(template.format(code)) == code


def test_extract_code_returns_last_block_despite_syntax_error():
    invalid_code = PROGRAM.replace("launch(x)\n", "launch(x\n")
    assert extract_code(make_block(DRAFT) + make_block(invalid_code)) == invalid_code


def test_extract_code_does_not_warn_about_invalid_escape(recwarn):
    code = PROGRAM + 'PATTERN = "\\d"\n'
    assert extract_code(make_block(code)) == code and not recwarn.list


def test_extract_code_ignores_code_in_reasoning():
    assert extract_code(f"<think>{make_block(PROGRAM)}</think>I give up.") == ""


def test_extract_code_finds_class_of_entry_point():
    code = PROGRAM.replace("ModelNew", "SwishNew")
    assert extract_code(make_block(code) + make_block("print(1)\n"), "Swish") == code


def test_get_reply_text_returns_last_assistant_message():
    messages = [
        {"role": "assistant", "content": "first"},
        {"role": "assistant", "content": [{"type": "text", "text": "last"}, {"type": "image"}]},
        {"role": "tool", "content": "output"},
    ]
    assert [get_reply_text(messages[:count]) for count in range(4)] == ["", "first", "last", "last"]


FRAGMENTS = ["```", "```python", "~~~", "\n", "\r", "    ", "> ", "1. ", "<a>", "</a>", "\0", "\ud800", MODEL]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=20).map("".join))
def test_extract_code_returns_program_after_any_reasoning(text):
    assert isinstance(extract_code(text), str)
    assert extract_code(f"{text}</think>{make_block(PROGRAM)}") == PROGRAM
