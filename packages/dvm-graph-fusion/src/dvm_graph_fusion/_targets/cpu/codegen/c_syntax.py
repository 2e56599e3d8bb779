"""Parses the C of the op and dtype tables, and of the machine's functions that those call.

It knows expressions, assignments and early returns. Anything else is ``UntranslatableError``.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_NATIVE = Path(__file__).parents[2] / "native"
_HEADERS = ("functions.h", "float8.h", "cpu_vector.h", "cpu_math.h")

_TOKEN = re.compile(r"0x[\da-f.]+p[-+]?\d+f?|\d[\w.]*(?:(?<=\de)[-+]\w+)?|\w+(?:::\w+)?"
                    r"|<<|>>|[<>=!]=|&&|\|\||\S")  # fmt: skip
_DEFINITION = re.compile(
    r"^(?:template <(.*)>\n)?DVM_(?:INLINE|OUTLINED) ([\w ]+) (\w+)\(([\w ,]*)\) "
    r"\{(.*\}$|(?s:.*?)^\})",
    re.MULTILINE,
)
_CONSTANT = re.compile(r"^constexpr double (\w+) = (.*);", re.MULTILINE)
_LEVELS = ("||", "&&", "|", "^", "&", "== !=", "< <= > >=", "<< >>", "+ -", "* / %")
_PRECEDENCE = {symbol: n for n, level in enumerate(_LEVELS) for symbol in level.split()}
_TYPE_WORDS = ("signed", "unsigned", "char", "short", "int", "long")


class UntranslatableError(Exception):
    pass


class Tree(NamedTuple):
    kind: str  # number, name, call, operator, assign, return or if
    text: str
    parts: tuple["Tree", ...] = ()
    types: tuple[str, ...] = ()
    """A call's template arguments, or the type that an assignment declares."""


class Definition(NamedTuple):
    template: tuple[str, ...]
    result: str
    parameters: tuple[tuple[str, str], ...]
    """The type and the name of each."""
    body: str


@functools.cache
def _headers() -> str:
    text = "\n".join((_NATIVE / name).read_text(encoding="utf-8") for name in _HEADERS)
    return re.sub(r" *//.*", "", text)


@functools.cache
def definitions() -> dict[str, list[Definition]]:
    found = defaultdict(list)
    for template, result, name, parameters, body in _DEFINITION.findall(_headers()):
        names = tuple(re.findall(r"(\w+)(?:,|$)", template))
        pairs = tuple(re.findall(r"(\w[\w ]*) (\w+)", parameters))
        found[name].append(Definition(names, result, pairs, body))
    return dict(found)


@functools.cache
def constants() -> dict[str, str]:
    return dict(_CONSTANT.findall(_headers()))


@functools.cache
def expression(text: str) -> Tree:
    parser = _Parser(f"{text};")
    tree = parser.expression()
    parser.expect(";")
    return tree


@functools.cache
def statements(body: str) -> tuple[Tree, ...]:
    return tuple(_Parser(body).statements())


class _Parser:
    def __init__(self, text: str) -> None:
        self.tokens = [*_TOKEN.findall(text), "", ""]
        self.at = 0

    def expect(self, token: str) -> None:
        if not self._takes(token):
            raise UntranslatableError(f"{self._peek()!r} in place of {token!r}")

    def statements(self) -> Iterator[Tree]:
        while not self._takes("}"):
            if self._takes("if"):
                self.expect("(")
                condition = self.expression()
                self.expect(")")
                self.expect("return")
                yield Tree("if", "", (condition, self.expression()))
            elif self._takes("return"):
                yield Tree("return", "", (self.expression(),))
            else:
                yield from self._assignments()
            self.expect(";")

    def expression(self) -> Tree:
        condition = self._binary(0)
        if not self._takes("?"):
            return condition
        chosen = self.expression()
        self.expect(":")
        return Tree("operator", "?", (condition, chosen, self.expression()))

    def _peek(self, ahead: int = 0) -> str:
        return self.tokens[self.at + ahead]

    def _next(self) -> str:
        if not self._peek():
            raise UntranslatableError("the text ends early")
        self.at += 1
        return self._peek(-1)

    def _takes(self, token: str) -> bool:
        return self._peek() == token and bool(self._next())

    def _assignments(self) -> Iterator[Tree]:
        words = []
        while self._peek(1) != "=":
            words.append(self._next())
        declared = " ".join(word for word in words if word not in ("const", "constexpr"))
        while True:
            name = self._next()
            self.expect("=")
            yield Tree("assign", name, (self.expression(),), (declared,) if declared else ())
            if not self._takes(","):
                return

    def _binary(self, lowest: int) -> Tree:
        left = self._unary()
        while _PRECEDENCE.get(self._peek(), -1) >= lowest:
            symbol = self._next()
            left = Tree("operator", symbol, (left, self._binary(_PRECEDENCE[symbol] + 1)))
        return left

    def _unary(self) -> Tree:
        token = self._next()
        if token in ("-", "~", "!"):
            return Tree("operator", token, (self._unary(),))
        if token == "(":
            return self._parenthesized()
        if token[0].isdigit():
            return Tree("number", token)
        if not token[0].isalpha():
            raise UntranslatableError(f"a stray {token!r}")
        if self._takes("{"):
            self.expect("}")
            return Tree("call", token, (Tree("number", "0"),))
        types = self._template_arguments()
        if not self._takes("("):
            return Tree("name", token)
        arguments = [self.expression()]
        while self._takes(","):
            arguments.append(self.expression())
        self.expect(")")
        return Tree("call", token, tuple(arguments), types)

    def _parenthesized(self) -> Tree:
        words = 0
        while self._peek(words) in _TYPE_WORDS:
            words += 1
        if words and self._peek(words) == ")":
            name = " ".join([self._next() for _ in range(words)])
            self.expect(")")
            return Tree("call", name, (self._unary(),))
        inner = self.expression()
        self.expect(")")
        return inner

    def _template_arguments(self) -> tuple[str, ...]:
        ahead = " ".join(self.tokens[self.at : self.at + 8])
        if not (match := re.match(r"< (\w+(?: , \w+)*) > \(", ahead)):
            return ()
        self.at += len(match[0].split()) - 1
        return tuple(match[1].split(" , "))
