// The CUDA machine's handlers: the body of its switch, or of one step of a specialized build.
// The includer defines ON(handler), `argument` and next_word().
#define OPERAND k.operands[argument & OPERAND_MASK]
#define PLACE ((argument >> PLACE_SHIFT) * NARROW_PLANE)
#define IS_STORING !(argument & IS_ONCE && threadIdx.y)

#define X(From) \
  ON(FETCH + From) map<From>(argument, [](float, float b) { return b; });
X(FROM_BFLOAT16)
X(FROM_FLOAT16)
X(FROM_NARROW)
X(FROM_CONSTANT)
X(FROM_FLOAT32)
X(FROM_BOOL)
#undef X

#define Y(NAME, From, expression) \
  ON(DIRECT_##NAME + From) map<From>(argument, [](float a, float b) { return expression; });
#define X(NAME, expression)          \
  Y(NAME, FROM_BFLOAT16, expression) \
  Y(NAME, FROM_FLOAT16, expression)  \
  Y(NAME, FROM_NARROW, expression)   \
  Y(NAME, FROM_CONSTANT, expression)
DVM_DIRECT_OPS(X)
#undef X
#undef Y

#define X(OPCODE, arity, In, Out, is_long, expression)                                            \
  ON(OPCODE) {                                                                                    \
    if constexpr (!is_rare(OPCODE))                                                               \
      map_planes<arity, (is_long ? 8 : E)>(argument, arity > 2 ? next_word() : 0,                 \
                                           [](float a, float b, float c) { return expression; }); \
  }
DVM_FLOAT_OPS(X)
#undef X

ON(RARE_OP) {
  const int opcode = next_word();
  map_planes<2, 4>(argument, 0, [&](float a, float b, float) {
    return as_float(unsigned(apply_to_words(opcode, to_word(a), to_word(b), 0)));
  });
}

#define X(FOLD, FINISH, T, identity, combine)                                                     \
  ON(FOLD)                                                                                        \
    fold(argument, sizeof(T) == 8 ? next_word() : 0, identity, [](T a, T b) { return combine; }); \
  ON(FINISH) finish<T>(argument, [](T a, T b) { return combine; });
DVM_REDUCTIONS(X)
#undef X

ON(SQUARE) {
  FOR_EACH(e, E) acc[e] *= acc[e];
}

ON(SPREAD) {
  const float value = as_float(unsigned(single(argument >> 1)));
  as<float4>(planes + (argument & 1) * PLANE) = {value, value, value, value};
}

ON(PUT) {
  FOR_EACH(n, E / 4)
    as<float4>(planes + argument + n * PLANE) = {acc[4 * n], acc[4 * n + 1], acc[4 * n + 2],
                                                 acc[4 * n + 3]};
}

ON(NARROW_OP) {
  const unsigned one = next_word(), two = next_word();
  as<Int>(narrows + number_of(one & 0xffff) * NARROW_PLANE) =
      apply_to_words(argument, single(one >> 16), single(two & 0xffff), single(two >> 16));
}

ON(INT_OP) {
  const unsigned one = next_word(), two = next_word(), result = one & 0xffff;
  FOR_EACH_ROLLED(e, E)
    if (lanes().has(e))
      write_word(
          element(result, e), kind_of(result),
          apply_to_words(argument, word(one >> 16, e), word(two & 0xffff, e), word(two >> 16, e)));
}

#define X(Size, V)                                                          \
  ON(LOAD_##Size##_BY_##V) {                                                \
    if (is_ragged<V>()) load_strided(planes + PLACE, OPERAND, Size);        \
    else load_runs<V, Size>(planes + PLACE, OPERAND, argument & IS_REUSED); \
  }
X(1, 4)
X(1, 8)
X(2, 4)
X(2, 8)
X(4, 4)
X(4, 8)
#undef X
ON(STRIDED_LOAD) load_strided(planes + PLACE, OPERAND, item_size(OPERAND.kind));
ON(NARROW_LOAD) load_narrow(narrows + PLACE, OPERAND);
ON(POSITION_LOAD) load_positions(planes + PLACE, OPERAND);
ON(WAIT) wait_for_copies();

#define X(HANDLER, Size, packed)                                                                  \
  ON(HANDLER) {                                                                                   \
    if (IS_STORING) store<Size>(OPERAND, argument & IN_RUNS, acc, [&](int n) { return packed; }); \
  }
X(STORE_BFLOAT16, 2, pack_bfloat16(acc[2 * n], acc[2 * n + 1]))
X(STORE_FLOAT16, 2, pack_float16(acc[2 * n], acc[2 * n + 1]))
X(STORE_FLOAT32, 4, __float_as_uint(acc[n]))
X(STORE_BOOL, 1, pack_bools(acc + 4 * n))
#undef X

ON(NARROW_STORE) {
  if (in_rows() && threadIdx.x == 0)
    write_word(address_of(OPERAND, item_size(OPERAND.kind)), OPERAND.kind,
               single(argument >> PLACE_SHIFT));
}

ON(INT_STORE) {
  const int size = item_size(OPERAND.kind);
  char* address = address_of(OPERAND, size);
  FOR_EACH_ROLLED(e, E)
    if (lanes().has(e) && IS_STORING)
      write_word(address + lanes().of(e) * OPERAND.lane_stride * size, OPERAND.kind,
                 word(argument >> PLACE_SHIFT, e));
}
