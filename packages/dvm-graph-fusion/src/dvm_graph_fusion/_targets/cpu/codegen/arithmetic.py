"""The tables' ops and conversions as vector code, translated from the C that the machine runs."""

from collections.abc import Sequence
from typing import Any

from ...._compiler.bytecode import OPCODES, Variant
from ...._ir.dtypes import DTYPES, FLOAT16, REGISTER_TYPES, DType
from ...._ir.ops import OPS
from ...extension import native
from . import c_syntax
from .c_syntax import Definition, Tree, UntranslatableError
from .c_values import DOUBLE, FLOAT, INT, TYPES, CType, Operators, Typed
from .form import IS_ARM, Form
from .writer import Integer, Value, Writer, mangled

Scope = dict[str, Any]
"""The values and the types that have names in a function."""

# Casts between the machine's vectors keep the bits.
_VECTORS = {"Real": FLOAT, "Whole": INT, "Bits": TYPES["unsigned"]}
# What the machine gets from its compiler, not from C that could be translated.
_INTRINSICS = {"v_sqrt": "sqrt", "v_abs": "fabs", "std::abs": "fabs", "v_copysign": "copysign"}
_ROUNDINGS = {"v_floor": "floor", "v_ceil": "ceil", "v_trunc": "trunc", "v_round": "nearbyint"}
_FUSED = {"v_multiply_add": "fma"}
_SATURATED = {"v_to_int32": INT, "v_to_int64": TYPES["Int"]} if IS_ARM else {}
_LIMITS = {"INT32_MIN": (INT, -(2**31)), "INT64_MIN": (TYPES["Int"], -(2**63))}


class Arithmetic(Operators):
    def __init__(self, writer: Writer, form: Form) -> None:
        super().__init__(writer)
        self.converts_halves = form.converts_halves
        self.machine, self.vector_bits = form.machine, form.width * FLOAT.bits
        self.intrinsics = _INTRINSICS | ({} if form.is_plain_sse else _ROUNDINGS | _FUSED)

    def apply(self, variant: Variant, operands: Sequence[Typed], lanes: Integer) -> Typed:
        """Only the first ``lanes`` may raise a fault, and the others may be left out."""
        op = OPS[variant.op]
        type = TYPES[op.result_type(variant.operands).c_type]
        try:
            with self.writer.attempt():
                exact = map(self.with_standard_nans, operands) if op.keeps_nans else operands
                scope = dict(zip("abc", exact, strict=False))
                result = self._evaluate_text(op.expression(variant.operands) or "", scope, type)
        except UntranslatableError:
            return self._interpret(variant, operands, lanes, type)
        is_plain = op.keeps_nans or result.truth or not type.is_floating
        return result._replace(has_stray_nans=not is_plain)

    def widen(self, dtype: DType, stored: Value) -> Typed:
        if dtype is FLOAT16 and self.converts_halves:
            halves = self.writer.cast("bitcast", stored, self.writer.vector("half"))
            return Typed(FLOAT, self.writer.cast("fpext", halves, self.writer.vector("float")))
        scope = {"a": Typed(TYPES[dtype.stored_as], stored)}
        return self._evaluate_text(dtype.load, scope, TYPES[dtype.register.c_type])

    def narrow(self, dtype: DType, a: Typed) -> Value:
        if dtype is FLOAT16 and self.converts_halves and not a.has_stray_nans:
            # LLVM drops a conversion that undoes another, and a signalling NaN would then stay one.
            a = self._evaluate_text(
                "a != a ? as_float(bits_of(a) | 0x400000u) : a", {"a": a}, FLOAT
            )
        return self._narrow(dtype, self.with_standard_nans(a))

    def _narrow(self, dtype: DType, a: Typed) -> Value:
        if dtype is FLOAT16 and self.converts_halves:
            halves = self.writer.cast("fptrunc", a.value, self.writer.vector("half"))
            return self.writer.cast("bitcast", halves, self.writer.vector("i16"))
        return self._evaluate_text(dtype.store, {"a": a}, TYPES[dtype.stored_as]).value

    def _interpret(
        self, variant: Variant, operands: Sequence[Typed], lanes: Integer, type: CType
    ) -> Typed:
        writer = self.writer
        # The machine reads and writes whole vectors of its own, which may be longer than ours.
        room = f"<{max(writer.width, self.vector_bits // FLOAT.bits)} x i64>"
        result, *places = [writer.on_stack(room) for _ in range(1 + len(operands))]
        for operand, place in zip(operands, places, strict=True):
            writer.store(self.with_standard_nans(operand).value, place)
        count = writer.cast("trunc", Value("i64", str(lanes)), "i32")
        arguments = Value("i32", str(OPCODES[variant.name])), count, result, *(places * 3)[:3]
        writer.call_address("void", native().cpu_function(self.machine, "apply_op", 0), *arguments)
        if lanes == 1:
            return Typed(type, writer.splat(writer.load(type.element, result)))
        return Typed(type, writer.load(writer.vector(type.element), result))

    def _evaluate_text(self, text: str, scope: Scope, type: CType) -> Typed:
        return self.convert(self._evaluate(c_syntax.expression(text), scope), type)

    def _evaluate(self, tree: Tree, scope: Scope) -> Typed:
        if tree.kind == "number":
            return self.number(tree.text)
        if tree.kind == "name":
            return self._named(tree.text, scope)
        parts = [self._evaluate(part, scope) for part in tree.parts]
        if tree.kind == "call":
            return self._call(tree, parts, scope)
        if tree.text == "?":
            return self.choose(*parts)
        return (self.unary if len(parts) == 1 else self.binary)(tree.text, *parts)

    def _named(self, name: str, scope: Scope) -> Typed:
        if name in scope:
            return scope[name]
        if name in _LIMITS:
            return self.constant(*_LIMITS[name])
        if name in c_syntax.constants():
            return self._evaluate_text(c_syntax.constants()[name], {}, DOUBLE)
        raise UntranslatableError(f"the name {name}")

    def _call(self, call: Tree, arguments: list[Typed], scope: Scope) -> Typed:
        name, first = call.text, arguments[0]
        if name in TYPES or name in scope:
            return self.convert(first, _type(name, scope))
        if name in _VECTORS:
            return self.reinterpret(first, _VECTORS[name])
        if call.types:
            return self._call_template(call, arguments, scope)
        if name == "splat":
            return self.convert(first, FLOAT)
        if name == "to_word":
            return self.convert(self._inline("bits_of", (), arguments), TYPES["Int"])
        if name in _SATURATED:
            return self.convert(self._saturated(first.value, _SATURATED[name]), TYPES["Int"])
        if all(argument.type == first.type and first.type.is_floating for argument in arguments):
            values = [argument.value for argument in arguments]
            if name in self.intrinsics:
                intrinsic = f"{self.intrinsics[name]}.{mangled(first.value.type)}"
                return Typed(first.type, self.writer.intrinsic(values[0].type, intrinsic, *values))
            if name in _FUSED:
                return self.binary("+", self.binary("*", *arguments[:2]), arguments[2])
            number = [TYPES[held.c_type] for held in REGISTER_TYPES].index(first.type)
            address = native().cpu_function(self.machine, name, number)
            if address and not _exact_overload(name, arguments):
                return Typed(first.type, self._call_linked(address, first.type, values))
        return self._inline(name, (), arguments)

    def _saturated(self, floats: Value, type: CType) -> Typed:
        vector = self.writer.vector(type.element)
        intrinsic = f"fptosi.sat.{mangled(vector)}.{mangled(floats.type)}"
        return Typed(type, self.writer.intrinsic(vector, intrinsic, floats))

    def _call_template(self, call: Tree, arguments: list[Typed], scope: Scope) -> Typed:
        first = arguments[0]
        if call.text in ("wrap", "v_round"):
            dtype = DTYPES[call.types[0].removeprefix("KIND_").lower()]
            return self.widen(dtype, self._narrow(dtype, first))
        given = [self.number(text) if text.isdigit() else _type(text, scope) for text in call.types]
        if call.text not in ("Lane", "bit_cast", "from_word"):
            return self._inline(call.text, given, arguments)
        type = _type(call.types[0], scope)
        if call.text == "Lane":
            return self.convert(first, type)
        if call.text == "from_word" and type == FLOAT:
            first = self.convert(first, INT)
        return self.reinterpret(first, type)

    def _call_linked(self, address: int, type: CType, values: list[Value]) -> Value:
        """It takes one of the processor's vectors, which may be shorter or longer than ours."""
        writer, lanes = self.writer, self.vector_bits // type.bits
        if lanes == writer.width:
            return writer.call_address(values[0].type, address, *values)
        if lanes > writer.width:
            repeated = [lane % writer.width for lane in range(lanes)]
            longer = [writer.shuffle(value, repeated) for value in values]
            result = writer.call_address(longer[0].type, address, *longer)
            return writer.shuffle(result, range(writer.width))
        results = []
        for first in range(0, writer.width, lanes):
            parts = [writer.shuffle(value, range(first, first + lanes)) for value in values]
            results.append(writer.call_address(parts[0].type, address, *parts))
        while len(results) > 1:
            lanes, pairs = 2 * lanes, zip(results[::2], results[1::2], strict=True)
            results = [writer.shuffle(low, range(lanes), high) for low, high in pairs]
        return results[0]

    def _inline(self, name: str, given: Sequence[Any], arguments: list[Typed]) -> Typed:
        definition = _overload(name, arguments)
        scope: Scope = dict(zip(definition.template, given, strict=False))
        for (type, parameter), argument in zip(definition.parameters, arguments, strict=True):
            if type in definition.template:
                scope.setdefault(type, argument.type)
            scope[parameter] = self.convert(argument, _type(type, scope))

        early_returns: list[tuple[Typed, ...]] = []
        for statement in c_syntax.statements(definition.body):
            *condition, value = [self._evaluate(part, scope) for part in statement.parts]
            if statement.kind == "assign":
                target, declared = statement.text, statement.types
                held = _type(declared[0], scope) if declared else self._named(target, scope).type
                scope[target] = self.convert(value, held)
                continue
            value = self.convert(value, _type(definition.result, scope))
            if statement.kind == "return":
                for holds, early in reversed(early_returns):
                    value = self.choose(holds, early, value)
                return value
            early_returns.append((*condition, value))
        raise UntranslatableError(f"{name} returns nothing")


def _type(name: str, scope: Scope) -> Any:
    if found := scope.get(name) or TYPES.get(name) or _VECTORS.get(name):
        return found
    raise UntranslatableError(f"the type {name}")


def _exact_overload(name: str, arguments: list[Typed]) -> Definition | None:
    known = TYPES | _VECTORS | {"Doubles": DOUBLE}
    for candidate in c_syntax.definitions().get(name, []):
        if [known.get(type) for type, _ in candidate.parameters] == [a.type for a in arguments]:
            return candidate
    return None


def _overload(name: str, arguments: list[Typed]) -> Definition:
    """As C++ picks: one with just these types, or else the template, or else the only one."""
    if exact := _exact_overload(name, arguments):
        return exact
    candidates = c_syntax.definitions().get(name, [])
    candidates = [candidate for candidate in candidates if candidate.template] or candidates
    if len(candidates) != 1 or len(candidates[0].parameters) != len(arguments):
        raise UntranslatableError(f"the function {name}")
    return candidates[0]
