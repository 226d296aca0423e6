"""A task's concrete syntax tree, with the names that its imports and assignments define."""

import re
from collections.abc import Iterator, Sequence

import libcst as cst
from libcst.helpers import get_full_name_for_node

_BYTE_ORDER_MARK = "\ufeff"


class NotEditableError(Exception):
    """The source has no place for an edit."""


class ParsedSource:
    """The syntax tree of a program. Rendering it reproduces every byte that was not edited.

    Attributes:
        module: The tree.
        definitions: The last top-level function or class of each name.

    Raises:
        NotEditableError: LibCST cannot parse `code`, or would not reproduce it.
    """

    def __init__(self, code: str) -> None:
        self._prefix = _BYTE_ORDER_MARK if code.startswith(_BYTE_ORDER_MARK) else ""
        try:
            self.module = cst.parse_module(code.removeprefix(_BYTE_ORDER_MARK))
        except (cst.ParserSyntaxError, cst.CSTValidationError) as error:
            raise NotEditableError(str(error).partition("\n")[0]) from None
        self.definitions = {
            node.name.value: node
            for node in self.module.body
            if isinstance(node, cst.FunctionDef | cst.ClassDef)
        }
        self._imports = dict(_iter_imports(self.module.body))
        if self.render_code({}) != code:
            raise NotEditableError("an edit would change its whitespace")

    def get_code(self, node: cst.CSTNode) -> str:
        return self.module.code_for_node(node)

    def get_qualified_name(self, node: cst.CSTNode) -> str:
        """Return a dotted name with its import alias resolved, or "" if `node` is another expression."""
        if isinstance(node, cst.Attribute):
            owner = self.get_qualified_name(node.value)
            return owner and f"{owner}.{node.attr.value}"
        return self._imports.get(node.value, node.value) if isinstance(node, cst.Name) else ""

    def format_name(self, qualified_name: str) -> str:
        """Return how the program refers to a name in torch, through its most specific import."""
        aliases = {target: alias for alias, target in self._imports.items()}
        parts = qualified_name.split(".")
        for length in range(len(parts), 0, -1):
            if alias := aliases.get(".".join(parts[:length])):
                return ".".join([alias, *parts[length:]])
        return qualified_name

    def render_code(
        self, replacements: dict[cst.CSTNode, cst.BaseStatement], removed: Sequence[cst.CSTNode] = ()
    ) -> str:
        """Return the source with top-level statements replaced or removed, and torch imported if needed."""
        body = [replacements.get(statement, statement) for statement in self.module.body]
        if "torch" not in self._imports.values() and any(
            self.get_code(new).count("torch.") > self.get_code(old).count("torch.")
            for old, new in replacements.items()
        ):
            index = next(
                index
                for index, statement in enumerate(self.module.body)
                if statement in replacements or any("torch" in name for _, name in _iter_imports([statement]))
            )
            body.insert(index, cst.parse_statement("import torch"))
        body = [statement for statement in body if statement not in removed]
        return self._prefix + self.module.with_changes(body=body).code


def find_identifiers(code: str) -> set[str]:
    """Return the words of `code` that may be variables, which excludes attributes and comments."""
    return set(re.findall(r"(?<![\w.])\w+", re.sub(r"#.*", "", code)))


def find_assignments(statements: Sequence[cst.CSTNode]) -> dict[str, cst.BaseExpression]:
    """Return the last value of each variable that `statements` assign outside nested blocks."""
    values = {}
    for statement in _iter_simple_statements(statements):
        match statement:
            case cst.Assign(targets=[cst.AssignTarget(target=cst.Name(value=name))], value=value):
                values[name] = value
            case cst.AnnAssign(target=cst.Name(value=name), value=cst.BaseExpression() as value):
                values[name] = value
    return values


def to_indented_block(suite: cst.BaseSuite) -> cst.IndentedBlock:
    """Return a function's body as a block, also if it is on the line of the `def`."""
    if isinstance(suite, cst.SimpleStatementSuite):
        line = cst.SimpleStatementLine(suite.body, trailing_whitespace=suite.trailing_whitespace)
        return cst.IndentedBlock([line])
    return cst.ensure_type(suite, cst.IndentedBlock)


def _iter_simple_statements(statements: Sequence[cst.CSTNode]) -> Iterator[cst.CSTNode]:
    for statement in statements:
        yield from statement.body if isinstance(statement, cst.SimpleStatementLine) else [statement]


def _iter_imports(statements: Sequence[cst.CSTNode]) -> Iterator[tuple[str, str]]:
    """Yield each name that `statements` import, with its qualified name."""
    for statement in _iter_simple_statements(statements):
        if isinstance(statement, cst.Import):
            for alias in statement.names:
                package = alias.evaluated_name.partition(".")[0]
                yield (
                    (alias.evaluated_alias, alias.evaluated_name)
                    if alias.evaluated_alias
                    else (package, package)
                )
        elif isinstance(statement, cst.ImportFrom) and statement.module:
            module_name = get_full_name_for_node(statement.module)
            for alias in () if isinstance(statement.names, cst.ImportStar) else statement.names:
                yield alias.evaluated_alias or alias.evaluated_name, f"{module_name}.{alias.evaluated_name}"
