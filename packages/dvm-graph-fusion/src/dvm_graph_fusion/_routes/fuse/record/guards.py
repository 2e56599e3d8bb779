"""Code for ``native/guards.cpp``, which checks that Python's objects are as a recording saw them.

An instruction reads some values from one object, and each value has a test. Some tests load the
value, so that later instructions can read from it. Only constants are held: all else is found by
its path at each call, and so is not kept alive.
"""

import array
import bisect
import enum
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from .... import _compat
from ...._targets.extension import native

ABSENT: Any = object()
"""The value of an item or attribute that is not there."""

Source = int
"""A loaded object's number; or the complement of a constant's."""
Path = str | tuple[Any, str, Any]
"""A name; or a path, a format and a key. It becomes text only if it is reported."""

Loaded = tuple[Sequence[torch.Tensor], Sequence[Any]]
"""What a match finds: the tensors, and the other objects that were asked for."""

_TEST_BITS, _FIELD_BITS = 3, 6
# The word of a function, a cell or a class that holds each, in Python 3.11 and 3.12.
_FIELDS = {"__globals__": 2, "__code__": 6, "__defaults__": 7, "__kwdefaults__": 8}
_FIELDS |= {"__closure__": 9, "cell_contents": 2, "__mro__": 43}
_ADDRESSES = range(1 << 22, 1 << 57, 8)


class Read(enum.IntEnum):
    DICT = 0
    """Each key and each value. The operand is their count."""
    SEQUENCE = 1
    NAMESPACE = 2
    """An instance's dict."""
    ITEM = 3
    ATTRIBUTE = 4
    CALL = 5
    """What the operand gives for the object."""
    SETTING = 6
    """What the object gives when called."""
    ADDRESS = 7
    """It has no test: no distinct object may have this number as its id."""
    STEADY = 8
    """It follows the arguments, and lists those that are likely to be the same at each call."""


class Test:
    IS, EQUALS, EMPTY, DISTINCT, TYPED, SAME, ANY = range(7)
    """``DISTINCT`` and ``TYPED`` check the type and load; the first, only an object that is new."""


class GuardWriter:
    def __init__(self, root: Any) -> None:
        self.code = [0]
        self.constants: list[Any] = [ABSENT]
        self.loaded = [root]
        self.distinct: list[int] = []
        self.loaded_paths: list[Path] = ["the call"]
        self._numbers = {id(ABSENT): 0}
        self._starts: list[int] = []
        self._reads: list[tuple[Path, str, Sequence[Any]]] = []

    def constant(self, value: Any) -> int:
        number = self._numbers.get(id(value))
        if number is None:
            number = self._numbers[id(value)] = len(self.constants)
            self.constants.append(value)
        return number

    def read(
        self, read: Read, source: Source, operand: int, path: Path, form: str, keys: Sequence[Any]
    ) -> None:
        """Its tests must follow. ``form`` and ``keys`` name their values, if there are several."""
        self._starts.append(len(self.code))
        self._reads.append((path, form, keys))
        self.code += read, source, operand

    def read_attribute(self, source: Source, name: str, path: Path) -> None:
        operand = self.constant(name) << _FIELD_BITS | _FIELDS.get(name, 0)
        self.read(Read.ATTRIBUTE, source, operand, path, "", ())

    def end_arguments(self) -> None:
        owner = self.loaded[0][0]
        steady = [
            source
            for source in self.distinct
            if self.loaded[source] is owner
            or issubclass(type(self.loaded[source]), torch.nn.Module)
        ]
        self.read(Read.STEADY, 0, len(steady), "the call", "", ())
        self.code += steady

    def test(self, test: int, value: Any) -> None:
        self.code.append(self.constant(value) << _TEST_BITS | test)

    def retest(self, place: int, test: int, value: Any) -> None:
        self.code[place] = self.constant(value) << _TEST_BITS | test

    def same(self, source: Source) -> None:
        self.code.append(source << _TEST_BITS | Test.SAME)

    def load(self, test: int, value: Any, path: Path) -> Source:
        self.test(test, type(value))
        if test == Test.DISTINCT:
            self.distinct.append(len(self.loaded))
        self.loaded.append(value)
        self.loaded_paths.append(path)
        return len(self.loaded) - 1

    def guard_ids(self) -> None:
        """For code that uses ids as keys: any number that could be one must stay whose it is."""
        owners = {id(self.loaded[source]): source for source in self.distinct}
        for address in set(addresses_in(self.constants)):
            if (source := owners.get(address)) is None:
                self.read(Read.ADDRESS, ~self.constant(address), 0, "an id", "", ())
            else:
                self.read(Read.CALL, source, self.constant(id), self.loaded_paths[source], "", ())
                self.test(Test.EQUALS, address)

    def finish(self, tensors: Sequence[Source]) -> "Guards":
        """The layouts of ``tensors`` are guarded too."""
        self.code[0] = len(self.loaded)
        return Guards(self, tensors)


class Guards:
    def __init__(self, writer: GuardWriter, tensors: Sequence[Source]) -> None:
        self._code = array.array("i", writer.code).tobytes()
        self._starts, self._reads = array.array("i", writer._starts), writer._reads
        self._constants, self._tensors = tuple(writer.constants), tensors
        self._tensor_paths = [writer.loaded_paths[source] for source in tensors]
        self._examples = [_describe(writer.loaded[source]) for source in tensors]
        self._check_tensors = _compat.tensor_check([writer.loaded[source] for source in tensors])
        self.ask_for(writer.distinct)

    def ask_for(self, others: Sequence[Source]) -> None:
        """What a match gives beside the tensors. At first that is every distinct object."""
        wanted = array.array("i", [*self._tensors, *others]).tobytes()
        self.native = native().make_guards(self._code, wanted, len(self._tensors))
        self._match = functools.partial(native().match_guards, self.native, self._constants)

    def match(self, root: Any) -> Loaded | None:
        """The objects at the recorded paths, if all is as it was."""
        loaded = self._match(root)
        if type(loaded) is int or not self._check_tensors(*loaded[0]):
            return None
        return loaded

    def difference(self, root: Any) -> Path:
        """Where a match failed."""
        loaded = self._match(root)
        if type(loaded) is not int:
            now = zip(loaded[0], self._examples, self._tensor_paths, strict=True)
            return next((path for x, then, path in now if _describe(x) != then), "a tensor")
        number = bisect.bisect(self._starts, loaded) - 1
        start, (path, form, keys) = self._starts[number], self._reads[number]
        read, position = array.array("i", self._code)[start], loaded - start - 3
        if position < 0 or not keys:
            return path
        return path, form, keys[position // 2 if read == Read.DICT else position]


def path_text(path: Path) -> str:
    if isinstance(path, str):
        return path
    parent, form, key = path
    text = path_text(parent)
    if text.endswith(("._modules", "._parameters", "._buffers")):
        return f"{text.rpartition('.')[0]}.{key}"
    return text + form.format(key)


def addresses_in(values: Iterable[Any]) -> Iterator[int]:
    for value in values:
        if type(value) is tuple:
            yield from addresses_in(value)
        elif type(value) is int and value in _ADDRESSES:
            yield value


def is_argument(path: Path) -> bool:
    while not isinstance(path, str):
        path = path[0]
    return path in ("args", "kwargs")


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """``itemgetter``, but it always gives a sequence."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def _describe(tensor: torch.Tensor) -> tuple[Any, ...]:
    if not _compat.has_plain_memory(tensor):
        return ()
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad
