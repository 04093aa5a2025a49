"""What a piece of code does with the values that it loads, read from its bytecode.

No hook sees a key of a dict being read. But where the code says `state["clip"]`, and uses `state` in no other way, it
can read no other key. Any instruction that is not understood counts as such another way.
"""

from __future__ import annotations

import dis
import functools
import sys
from collections import defaultdict
from collections.abc import Sequence
from types import CodeType
from typing import Any, NamedTuple

import attrs


@attrs.define(eq=False)
class Use:
    """What is done with one variable, attribute or item."""

    is_loaded: bool = False
    escapes: bool = False
    """Whether its value goes anywhere but to the `attributes`, `items` and `aliases` below."""
    attributes: dict[str, Use] = attrs.Factory(lambda: defaultdict(Use))
    items: dict[str | int, Use] = attrs.Factory(lambda: defaultdict(Use))
    aliases: list[Use] = attrs.Factory(list)
    """The uses of the variables that take its value."""
    is_searched: bool = False
    """Whether it stands to the right of `in`."""
    calls_get: bool = False
    """Whether some of the `items` are read as `value.get(key)`."""
    item_appenders: set[str] = attrs.Factory(set)
    """The `APPENDERS` in `value[key].append(x)` with a computed key, and in `value.setdefault(key, []).append(x)`."""


ANY_USE = Use(is_loaded=True, escapes=True)
APPENDERS = frozenset({"append", "extend"})

_FILLERS = ("EXTENDED_ARG", "NOP", "PRECALL")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_PAIRS = {"LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"), "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST")}
_SEE_ALL_VARIABLES = frozenset({"locals", "vars", "eval", "exec"})
_SET_BY_NAME = frozenset({"setattr", "__setattr__", "delattr", "__dict__"})


class _Op(NamedTuple):
    name: str
    argument: Any = None
    offset: int = -1
    is_jump_target: bool = False


def _ops(code: CodeType) -> list[_Op]:
    """The instructions, in a form that is the same for each version of Python, and padded at the end."""
    ops = []
    for op in dis.get_instructions(code):
        name = op.opname.replace("_BORROW", "")
        if name in _PAIRS:
            ops += [_Op(part, variable, op.offset, True) for part, variable in zip(_PAIRS[name], op.argval)]
        elif name == "BINARY_OP" and op.argrepr == "[]":
            ops.append(_Op("BINARY_SUBSCR"))
        elif name == "LOAD_ATTR" and sys.version_info >= (3, 12) and op.arg and op.arg & 1:
            ops.append(_Op("LOAD_METHOD", op.argval, op.offset, op.is_jump_target))
        elif name not in _FILLERS or op.is_jump_target:
            ops.append(_Op(name, op.argval, op.offset, op.is_jump_target))
    return ops + [_Op("NOP")] * 4


def _is_key(op: _Op) -> bool:
    return op.name in _CONSTANTS and type(op.argument) in (str, int)


def _are_arguments_of_get(ops: Sequence[_Op]) -> bool:
    """Whether these push a constant key, perhaps a constant default, and make the call."""
    count = 2 if ops[1].name in _CONSTANTS else 1
    return _is_key(ops[0]) and ops[count][:2] == ("CALL", count)


def _after_key(ops: Sequence[_Op], at: int) -> int:
    """Skip the instructions that push a key: a constant, a variable, or a string that is made of those.

    They leave alone what is on the stack already. Gives `at` if there is no such key.
    """
    depth = 0
    for end in range(at, len(ops)):
        op = ops[end]
        if op.name in _CONSTANTS or op.name in ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_DEREF", "LOAD_GLOBAL"):
            depth += 1
        elif op.name == "BUILD_STRING" and op.argument <= depth:
            depth -= op.argument - 1
        elif op.name == "BINARY_OP" and depth > 1:
            depth -= 1
        elif not depth or not (op.name == "FORMAT_SIMPLE" or op[:2] == ("FORMAT_VALUE", (None, False))):
            return end if depth == 1 else at
    return at


def _item_appender(ops: Sequence[_Op], at: int) -> str | None:
    """The name of the method, if these take an item of the value on the stack only to append to it."""
    sets_default = ops[at].name in _ATTRIBUTES and ops[at].argument == "setdefault"
    lookup = [("BUILD_LIST", 0), ("CALL", 2)] if sets_default else [("BINARY_SUBSCR", None)]
    start = at + 1 if sets_default else at
    end = _after_key(ops, start)
    *found, method = ops[end : end + len(lookup) + 1]
    is_lookup = end > start and [op[:2] for op in found] == lookup
    return method.argument if is_lookup and method.name in _ATTRIBUTES and method.argument in APPENDERS else None


class CodeUses:
    """The uses of the globals, free variables, imports and attributes of one code object."""

    def __init__(self, code: CodeType) -> None:
        self.globals: dict[str, Use] = defaultdict(Use)
        self.cells: dict[str, Use] = defaultdict(Use)
        self.imports: list[tuple[str, int, Use]] = []
        """Each module's name, the number of dots before it, and its use."""
        self.sites: dict[tuple[int, str], Use] = {}
        """By the offset and the name of each load of an attribute."""
        texts = [text for text in code.co_consts if isinstance(text, str) and text.isidentifier()]
        self.mentioned = (*code.co_names, *texts, code.co_name)
        self.stored: set[str | int] = set() if _SET_BY_NAME.isdisjoint(code.co_names) else set(texts)
        """The names and constant keys that it may assign."""
        self._locals: dict[str, Use] = defaultdict(Use)
        self._ops = _ops(code)
        methods = {op.argument for op in self._ops if op.name == "LOAD_METHOD"}
        others = {op.argument for op in self._ops if op.name != "LOAD_METHOD" and type(op.argument) is str}
        self.only_called = {*methods, code.co_name} - others
        """The names that it mentions, and whose values it can't get hold of."""
        at = 0
        while at < len(self._ops):
            at = self._scan(at)
        for inner in (constant for constant in code.co_consts if isinstance(constant, CodeType)):
            for name in set(inner.co_freevars).intersection(code.co_freevars):
                self.cells[name].is_loaded = True
                self.cells[name].aliases.append(uses_of(inner).cells[name])
        if not _SEE_ALL_VARIABLES.isdisjoint(code.co_names):
            for use in (*self._locals.values(), *map(self.cells.__getitem__, code.co_freevars)):
                use.is_loaded = use.escapes = True
        del self._ops, self._locals

    def _scan(self, at: int) -> int:
        """Take in the instruction, with those that go on to use its value. Returns the position of the next."""
        name, argument, *_ = self._ops[at]
        if name == "IMPORT_NAME":
            return self._scan_import(at)
        if name in _ATTRIBUTES:
            return self._follow(Use(), at)
        if name.endswith(("_GLOBAL", "_NAME", "_GLOBALS")):
            use = self.globals[argument]
        elif name.endswith("DEREF"):
            use = self.cells[argument]
        elif name.startswith("LOAD_FAST"):
            use = self._locals[argument]
        else:
            if name in ("STORE_ATTR", "DELETE_ATTR"):
                self.stored.add(argument)
            return at + 1
        if not name.startswith("LOAD"):
            self.stored.add(argument)
            return at + 1
        if self._ops[at + 1].name == "CONTAINS_OP" and _is_key(self._ops[at - 1]) and not self._ops[at].is_jump_target:
            use.is_loaded = use.items[self._ops[at - 1].argument].is_loaded = True
            return at + 1
        return self._follow(use, at + 1)

    def _scan_import(self, at: int) -> int:
        level, names, module = (op.argument for op in self._ops[at - 2 : at + 1])
        if names is None:  # `import a.b` gives `a`
            self.imports.append((module.partition(".")[0], 0, use := Use()))
            return self._follow(use, at + 1)
        self.imports.append((module, level if isinstance(level, int) else 0, use := Use(is_loaded=True)))
        at += 1
        while self._ops[at].name == "IMPORT_FROM":
            self._follow(use.attributes[self._ops[at].argument], at + 1)
            self._scan(at + 1)
            at += 2
        use.escapes = self._ops[at].name != "POP_TOP"
        return at

    def _follow(self, use: Use, at: int) -> int:
        """`use` is that of the value which is on top of the stack before this instruction."""
        while True:
            use.is_loaded, (op, *later) = True, self._ops[at : at + 4]
            if op.name in _ATTRIBUTES and op.argument == "get" and _are_arguments_of_get(later):
                item = use.items[later[0].argument]
                use.calls_get = item.is_loaded = item.escapes = True
                return at + 1
            is_literal = _is_key(op) and later[0].name == "BINARY_SUBSCR"
            if not is_literal and (appender := _item_appender(self._ops, at)):
                use.item_appenders.add(appender)
                return at + 1 if op.name in _ATTRIBUTES else at
            if op.name in _ATTRIBUTES:
                use = self.sites[op.offset, op.argument] = use.attributes[op.argument]
                at += 1
            elif is_literal:
                use, at = use.items[op.argument], at + 2
            else:
                self._end(use, op, later)
                return at

    def _end(self, use: Use, op: _Op, later: Sequence[_Op]) -> None:
        if op.name == "STORE_FAST":
            use.aliases.append(self._locals[op.argument])
        elif op.name == "STORE_ATTR":
            use.attributes.setdefault(op.argument, Use())
        elif _is_key(op) and later[0].name == "STORE_SUBSCR":
            use.items.setdefault(op.argument, Use())
            self.stored.add(op.argument)
        elif _is_key(op) and [each[:2] for each in later] == [("COPY", 2), ("COPY", 2), ("BINARY_SUBSCR", None)]:
            item = use.items[op.argument]  # as in `state["sum"] += x`
            item.is_loaded = item.escapes = True
            self.stored.add(op.argument)
        elif op.name == "CONTAINS_OP":
            use.is_searched = True
        elif not op.name.endswith(("_IF_NONE", "_IF_NOT_NONE")):
            use.escapes = True


@functools.lru_cache(maxsize=1 << 12)
def uses_of(code: CodeType) -> CodeUses:
    return CodeUses(code)
