// The CUDA machine's handlers: the body of its switch, or of one step of a specialized build.
// The includer defines ON(handler), INDEX, `argument` and next_word().
#define OPERAND k.operands[argument & OPERAND_MASK]
#define PLACE ((argument >> PLACE_SHIFT) * NARROW_PLANE)
#define IS_STORING !(argument & IS_ONCE && threadIdx.y)

#define X(NAME, ...) \
  ON(FETCH_##NAME) map<KIND_##NAME>(argument, [](float, float b) { return b; });
DVM_FLOAT_DTYPES(X)
DVM_READINGS(X)
X(NARROW)
X(CONSTANT)
#undef X

#define X(NAME, FROM, expression) \
  ON(NAME##_FROM_##FROM) map<KIND_##FROM>(argument, [](float a, float b) { return expression; });
DVM_DIRECT_OPS(X)
#undef X

#define X(NAME, arity, is_long, expression)        \
  ON(APPLY_##NAME)                                 \
    apply<APPLY_##NAME, arity, (is_long ? 8 : E)>( \
        argument, arity > 2 ? next_word() : 0,     \
        [](float a, float b, float c) { return expression; });
DVM_COMMON_OPS(X)
#undef X

ON(RARE_OP) {
  const unsigned third = next_word(), opcode = next_word();
  map_planes<3, 4>(argument, third, [&](float a, float b, float c) {
    return from_word<float>(apply_to_words(opcode, to_word(a), to_word(b), to_word(c)));
  });
}

#define X(FOLD, FINISH, T, identity, combine)                           \
  ON(DO_##FOLD)                                                         \
    fold(argument, words_in(DO_##FOLD) > 1 ? next_word() : 0, identity, \
         [](T a, T b) { return combine; });                             \
  ON(DO_##FINISH) finish<T>(argument, [](T a, T b) { return combine; });
DVM_REDUCTIONS(X)
#undef X

ON(SQUARE) {
  FOR_EACH(e, E) acc[e] *= acc[e];
}

ON(FOLD_PRODUCTS) fold_products(argument, next_word());

ON(ACROSS) {
  const auto add = [](float a, float b) { return a + b; };
  const float total = row_total(own_total(0.0f, add), add);
  FOR_EACH(e, E) acc[e] = total;
}

ON(DIVIDE_BY_SINGLE) {
  const Divisor divisor(as_float(unsigned(single(argument))));
  FOR_EACH(e, E) acc[e] = divisor.divide(acc[e]);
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
  Int& result = as<Int>(narrows + number_of(one & 0xffff) * NARROW_PLANE);
  if (!in_rows()) result = 0;  // What a row beyond the tensor computes could fail an index's check.
  else
    result = apply_to_words(argument, single(one >> 16), single(two & 0xffff), single(two >> 16));
}

ON(WORD_OP) {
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
ON(INDEXED_LOAD) load_indexed(planes + PLACE, OPERAND, INDEX, argument& IN_RUNS);
ON(NARROW_LOAD) load_narrow(narrows + PLACE, OPERAND, INDEX);
ON(POSITION_LOAD) load_positions(planes + PLACE, OPERAND);
ON(WAIT) wait_for_copies();

#define X(NAME)                                                                       \
  ON(STORE_##NAME) {                                                                  \
    constexpr int SIZE = item_size(KIND_##NAME);                                      \
    const auto word = [&](int n) { return pack<KIND_##NAME>(acc + n * (4 / SIZE)); }; \
    if (IS_STORING) store<SIZE>(OPERAND, argument & IN_RUNS, acc, word);              \
  }
DVM_FLOAT_DTYPES(X)
#undef X

ON(NARROW_STORE) {
  if (in_rows() && threadIdx.x == 0)
    write_word(address_of(OPERAND, item_size(OPERAND.kind)), OPERAND.kind,
               single(argument >> PLACE_SHIFT));
}

ON(INDEXED_STORE) {
  const Indexed to = indexed(OPERAND, INDEX);
  const bool is_float = type_of(OPERAND.kind) == TYPE_FLOAT32;
  FOR_EACH_ROLLED(e, E) {
    if (lanes().has(e))
      store_indexed(to, lanes().of(e), OPERAND.kind,
                    is_float ? to_word(acc[0]) : word(argument >> PLACE_SHIFT, e));
    const float stored[] = {acc[0]};
    rotate(acc, stored);
  }
}

ON(WORD_STORE) {
  const int size = item_size(OPERAND.kind);
  char* address = address_of(OPERAND, size);
  FOR_EACH_ROLLED(e, E)
    if (lanes().has(e) && IS_STORING)
      write_word(address + lanes().of(e) * OPERAND.lane_stride * size, OPERAND.kind,
                 word(argument >> PLACE_SHIFT, e));
}
