// What a match of guards has learned, so that the next need not find each object by its path.
//
// Most objects are *steady*: they stay where they are. All that the guards ask of those follows
// from some words of memory, such as an object's type or a dict's version. A list of them is read
// several times faster than a chain of pointers, above all when the model has pushed them out of
// the cache.
#pragma once
#include "python_objects.h"

#include <algorithm>
#include <cstdint>
#include <unordered_map>
#include <utility>
#include <vector>

using Word = uintptr_t;

class AddressSet {
 public:
  bool has(const void* address) const { return slots[place_of(address)]; }

  // Returns false if it was there.
  bool insert(const void* address) {
    const size_t place = place_of(address);
    if (slots[place]) return false;
    slots[place] = address;
    if (4 * ++count > slots.size()) grow();
    return true;
  }

  bool meets(const AddressSet& other) const {
    for (const void* address : slots)
      if (address && other.has(address)) return true;
    return false;
  }

 private:
  int bits = 5;
  size_t count = 0;
  std::vector<const void*> slots = std::vector<const void*>(size_t(1) << bits);

  size_t place_of(const void* address) const {
    size_t place = Word(address) * 0x9E3779B97F4A7C15ull >> (64 - bits);
    while (slots[place] && slots[place] != address) place = (place + 1) & (slots.size() - 1);
    return place;
  }

  void grow() {
    bits += 2;
    const auto old = std::exchange(slots, std::vector<const void*>(size_t(1) << bits));
    for (const void* address : old)
      if (address) slots[place_of(address)] = address;
  }
};

// It holds no reference. Each fact is about an object that must be alive if the facts before it
// hold, so they are checked in order, and no Python runs meanwhile.
class Shortcut {
 public:
  struct Fact {
    const Word* where;
    Word word;
  };
  struct Instruction {
    int32_t place, first_slot;
  };
  struct Mark {
    size_t facts, distinct_objects;
    int32_t slot;
  };

  std::vector<Fact> facts;
  std::vector<Instruction> rest;  // those that no facts stand for
  std::vector<PyObject*> steady;  // by slot; null for the others
  std::vector<int32_t> held;      // the steady slots that `rest` reads, or that are returned
  std::vector<const void*> distinct_objects;
  AddressSet distinct;
  size_t hits = 0;

  explicit Shortcut(size_t slots) : steady(slots) {}

  // `loaded` and `arguments` are of the call's own arguments. If a fact fails, `changed` is its
  // word.
  bool applies(const std::vector<PyObject*>& loaded, const AddressSet& arguments,
               const Word*& changed) const {
    for (const int32_t slot : anchors)
      if (loaded[slot] != steady[slot]) return false;
    for (const Fact& fact : facts)
      if (*fact.where != fact.word) return changed = fact.where, false;
    return !arguments.meets(distinct);
  }

  bool has_paid() const { return hits >= HITS_TO_PAY; }

  void anchor(int32_t slot, PyObject* argument) {
    anchors.push_back(slot);
    steady[slot] = argument;
  }

  Mark mark(int32_t slot) const { return {facts.size(), distinct_objects.size(), slot}; }

  // Forgets what the last instruction added.
  void leave_to_code(const Mark& before, int32_t end_slot, int32_t place, int32_t source) {
    facts.resize(before.facts);
    distinct_objects.resize(before.distinct_objects);
    std::fill(steady.begin() + before.slot, steady.begin() + end_slot, nullptr);
    rest.push_back({place, before.slot});
    if (source >= 0 && steady[source]) held.push_back(source);
  }

  void complete(const std::vector<int32_t>& wanted) {
    for (const void* object : std::exchange(distinct_objects, {})) distinct.insert(object);
    for (const int32_t slot : wanted)
      if (steady[slot]) held.push_back(slot);
  }

 private:
  static constexpr size_t HITS_TO_PAY = 8;
  std::vector<int32_t> anchors;  // the slots of the steady arguments
};

// The words that keep changing though the guards hold, such as the version of a script's globals.
// Null stands for the anchors.
class Restless {
 public:
  bool has(const Word* word) const {
    if (blamed.empty()) return false;
    const auto found = blamed.find(word);
    return found != blamed.end() && found->second >= TIMES;
  }

  void blame(const Word* word) { ++blamed[word], ++blames; }
  bool is_full() const { return blames >= MAX_BLAMES; }

 private:
  static constexpr int TIMES = 3, MAX_BLAMES = 4096;
  std::unordered_map<const Word*, int> blamed;
  int blames = 0;
};
