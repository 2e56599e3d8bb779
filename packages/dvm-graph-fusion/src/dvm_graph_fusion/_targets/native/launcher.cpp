// The launch path: finds the plan for a call's shapes, allocates, and runs the kernels.
// It looks torch's stable C functions up at run time, so one build serves every supported torch.
#include "launcher.h"

#include "cpu_builds.h"
#include "cuda_queue.h"
#include "tensors.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string_view>
#include <type_traits>
#include <unordered_map>

namespace {

constexpr size_t MAX_PLANS = 128;
constexpr Int SMALL_BYTES = 1 << 14, ALIGNMENT = 64;

PyObject* lookup_error;  // eager raises one of its two bases, depending on the op

template <class T>
void set_constant(Int& word, PyObject* number) {
  T value;
  if constexpr (std::is_integral_v<T>) value = PyLong_AsLongLong(number);
  else value = PyFloat_AsDouble(number);
  if (value == -1 && PyErr_Occurred()) throw PythonError{};
  std::memcpy(&word, &value, sizeof value);
}

struct Allocation {
  size_t buffer;
  Object arguments;  // for the allocator, or for reinterpret_tensor; null reuses the donor as it is
  Int donor, bytes;
};

struct Launch {
  Kernel kernel;
  void* cuda_function;
  mutable HotBuild own_build, batch_build;
  mutable CpuBuildFinder cpu_build;
};

// One launch; or several small ones for CUDA, none of which depends on another.
using Stack = std::vector<Launch>;

struct Plan {
  size_t buffer_count = 0;
  std::vector<Allocation> allocations;
  std::vector<Stack> stacks;
  std::vector<size_t> outputs;
  mutable HotBuild stack_machine;
};

struct KeyHash {
  size_t operator()(const std::vector<Int>& key) const {
    return std::hash<std::string_view>()(
        {reinterpret_cast<const char*>(key.data()), 8 * key.size()});
  }
};

// A call's arguments and allocations, by buffer number.
struct Buffers {
  std::vector<PyObject*> objects;
  std::vector<char*> pointers;
  void make_room(const Plan& plan) {
    objects.resize(plan.buffer_count);
    pointers.resize(plan.buffer_count);
  }
  ~Buffers() {
    for (PyObject* object : objects) Py_XDECREF(object);
  }
};

struct Call {
  Object args;
  Buffers buffers;
  std::shared_ptr<const Plan> plan;  // null if the reference interpreter must run it
};

class Launcher {
 public:
  std::string kinds;  // one letter for each argument: tensor, symbol or number
  Object make_plan, fall_back, allocate, current_stream, specialize;
  void* cuda_context = nullptr;
  bool starts_early = false;
  std::unordered_map<std::vector<Int>, std::shared_ptr<const Plan>, KeyHash> plans;

  // Takes the arguments of one call, or of several that do not depend on each other.
  PyObject* call(PyObject* args) {
    const size_t given = PyTuple_Size(args), each = kinds.size();
    if (given != each && (!given || !each || given % each))
      fail(PyExc_TypeError, "the region takes " + std::to_string(each) + " arguments");
    std::vector<Call> calls(given == each ? 1 : given / each);
    for (size_t n = 0; n < calls.size(); ++n) {
      Call& call = calls[n];
      call.args =
          given == each ? borrow(args) : own(PyTuple_GetSlice(args, n * each, (n + 1) * each));
      std::vector<Int> key;
      if (describe(call.args.get(), key, call.buffers)) call.plan = find_plan(call.args.get(), key);
    }

    const CudaContextGuard context(cuda_context);
    const Object outputs = own(PyList_New(0));
    for (Call *first = calls.data(), *last, *end = first + calls.size(); first < end;
         first = last) {
      last = std::find_if(first, end, [&](const Call& call) { return call.plan != first->plan; });
      if (first->plan) run(first, last);
      for (; first < last; ++first) append_outputs(*first, outputs.get());
    }
    return PyList_AsTuple(outputs.get());
  }

 private:
  // Calls of one plan.
  void run(Call* first, Call* last) const {
    if (last - first > 1) allocate_shared(first, last);
    for (Call* call = first; call < last; ++call) {
      allocate_buffers(*call->plan, call->args.get(), call->buffers);
      if (!cuda_context) run_plan_on_cpu(*call->plan, call->args.get(), call->buffers);
    }
    if (!cuda_context) return;
    void* stream = PyLong_AsVoidPtr(own(PyObject_CallNoArgs(current_stream.get())).get());
    CudaQueue queue(specialize.get(), stream, starts_early);
    if (last - first > 1) run_batch_on_cuda(first, last, queue);
    else run_plan_on_cuda(*first->plan, first->args.get(), first->buffers, queue);
  }

  void append_outputs(const Call& call, PyObject* outputs) const {
    if (!call.plan) {
      const Object results = own(PyObject_Call(fall_back.get(), call.args.get(), nullptr));
      own(PySequence_InPlaceConcat(outputs, results.get()));
      return;
    }
    for (const size_t buffer : call.plan->outputs) {
      PyObject* output = buffer < kinds.size() ? PyTuple_GetItem(call.args.get(), buffer)
                                               : call.buffers.objects[buffer];
      if (PyList_Append(outputs, output)) throw PythonError{};
    }
  }

  // Returns false for a tensor that has no plain memory.
  bool describe(PyObject* args, std::vector<Int>& key, Buffers& buffers) const {
    key.reserve(12 * kinds.size());
    buffers.pointers.reserve(kinds.size() + 16);
    buffers.pointers.resize(kinds.size());
    for (size_t n = 0; n < kinds.size(); ++n) {
      PyObject* arg = PyTuple_GetItem(args, n);
      if (kinds[n] == 's') key.push_back(as_int(arg));
      if (kinds[n] != 't') continue;
      if (!is_plain_tensor(arg)) return false;
      const TensorHandle tensor = handle_of(arg);
      if (!(buffers.pointers[n] = tensor.data())) return false;
      tensor.append_layout(key);
    }
    return true;
  }

  std::shared_ptr<const Plan> find_plan(PyObject* args, const std::vector<Int>& key) {
    if (const auto found = plans.find(key); found != plans.end()) return found->second;
    const Object made = own(PyObject_Call(make_plan.get(), args, nullptr));
    const auto plan = made.get() == Py_None ? nullptr : read_plan(made.get(), args);
    // Held by value here, so that eviction cannot free a plan that another thread is running.
    if (plans.size() >= MAX_PLANS)
      plans.erase(std::next(plans.begin(), KeyHash()(key) % MAX_PLANS));
    return plans[key] = plan;
  }

  // See MachineRunner._make_plan for the layout.
  std::shared_ptr<const Plan> read_plan(PyObject* made, PyObject* args) const {
    PyObject *allocations, *stacks, *outputs;
    if (!PyArg_ParseTuple(made, "O!O!O!", &PyList_Type, &allocations, &PyList_Type, &stacks,
                          &PyTuple_Type, &outputs))
      throw PythonError{};
    auto plan = std::make_shared<Plan>();
    std::vector<Int> extents(kinds.size());
    for (size_t n = 0; n < kinds.size(); ++n)
      if (kinds[n] == 't') extents[n] = handle_of(PyTuple_GetItem(args, n)).extent();

    for (Py_ssize_t n = 0; n < PyList_Size(allocations); ++n) {
      Int buffer, donor, bytes;
      PyObject* arguments;
      if (!PyArg_ParseTuple(PyList_GetItem(allocations, n), "LLLO", &buffer, &donor, &bytes,
                            &arguments))
        throw PythonError{};
      const bool has_donor = donor >= 0 && donor < Int(kinds.size()) && bytes <= extents[donor];
      if (buffer < Int(kinds.size()) || buffer > 1 << 20 || !(has_donor || donor == -1) ||
          !(PyTuple_Check(arguments) || (has_donor && arguments == Py_None)))
        fail(PyExc_ValueError, "malformed plan: a bad allocation");
      if (Int(extents.size()) <= buffer) extents.resize(buffer + 1);
      extents[buffer] = bytes;
      plan->allocations.push_back(
          {size_t(buffer), arguments == Py_None ? nullptr : borrow(arguments), donor, bytes});
    }
    plan->buffer_count = extents.size();

    plan->stacks.resize(PyList_Size(stacks));
    for (size_t n = 0; n < plan->stacks.size(); ++n)
      read_stack(PyList_GetItem(stacks, n), extents, plan->stacks[n]);

    for (Py_ssize_t n = 0; n < PyTuple_Size(outputs); ++n) {
      const size_t buffer = as_int(PyTuple_GetItem(outputs, n));
      if (buffer >= extents.size() || extents[buffer] <= 0)
        fail(PyExc_ValueError, "malformed plan: an output has no buffer");
      plan->outputs.push_back(buffer);
    }
    return plan;
  }

  void read_stack(PyObject* launches, const std::vector<Int>& extents, Stack& stack) const {
    if (!PyList_Check(launches)) fail(PyExc_ValueError, "malformed plan: a stack is not a list");
    stack.resize(PyList_Size(launches));
    for (size_t n = 0; n < stack.size(); ++n) {
      read_launch(PyList_GetItem(launches, n), extents, stack[n]);
      if (cuda_context && stack.size() > 1 && !can_stack(stack[n].kernel))
        fail(PyExc_ValueError, "malformed plan: a kernel is too large for a stack");
    }
  }

  void read_launch(PyObject* described, const std::vector<Int>& extents, Launch& launch) const {
    const char* bytes;
    Py_ssize_t size;
    unsigned long long function;
    if (!PyArg_ParseTuple(described, "y#K", &bytes, &size, &function)) throw PythonError{};
    if (size != sizeof(Kernel))
      fail(PyExc_ValueError, "malformed bytecode: wrong length; was the extension rebuilt?");
    std::memcpy(&launch.kernel, bytes, size);
    launch.cuda_function = reinterpret_cast<void*>(function);
    const std::string problem = prepare(launch.kernel, cuda_context, extents);
    if (!problem.empty()) fail(PyExc_ValueError, "malformed bytecode: " + problem);
    for (int n = 0; n < launch.kernel.constant_count; ++n) {
      const int argument = launch.kernel.constant_arguments[n];
      if (argument >= 0 && (size_t(argument) >= kinds.size() || kinds[argument] != 'n'))
        fail(PyExc_ValueError, "malformed bytecode: a constant has no argument");
    }
  }

  // To allocate a small temporary costs more than to compute it, so calls share one tensor.
  void allocate_shared(Call* first, Call* last) const {
    const Plan& plan = *first->plan;
    for (const auto& [buffer, arguments, donor, bytes] : plan.allocations) {
      const bool is_output = std::count(plan.outputs.begin(), plan.outputs.end(), buffer);
      if (is_output || donor >= 0 || bytes > SMALL_BYTES) continue;
      const Int pitch = (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
      // An element has at least one byte.
      const Object shared =
          own(PyObject_CallFunction(allocate.get(), "(L)(i)O", pitch * (last - first), 1,
                                    PyTuple_GetItem(arguments.get(), 2)));
      char* start = handle_of(shared.get()).data();
      for (Call* call = first; call < last; ++call, start += pitch) {
        call->buffers.make_room(plan);
        call->buffers.objects[buffer] = Py_NewRef(shared.get());
        call->buffers.pointers[buffer] = start;
      }
    }
  }

  void allocate_buffers(const Plan& plan, PyObject* args, Buffers& buffers) const {
    buffers.make_room(plan);
    for (const auto& [buffer, arguments, donor, bytes] : plan.allocations) {
      PyObject*& tensor = buffers.objects[buffer];
      if (tensor) continue;
      if (donor < 0) {
        tensor = checked(PyObject_Call(allocate.get(), arguments.get(), nullptr));
        buffers.pointers[buffer] = handle_of(tensor).data();
        if (!cuda_context) prefer_huge_pages(buffers.pointers[buffer], bytes);
        continue;
      }
      PyObject* memory = PyTuple_GetItem(args, donor);
      tensor = !arguments ? Py_NewRef(memory)
                          : checked(PyObject_CallFunctionObjArgs(
                                reinterpret_tensor, memory, PyTuple_GetItem(arguments.get(), 0),
                                PyTuple_GetItem(arguments.get(), 1), nullptr));
      buffers.pointers[buffer] = buffers.pointers[donor];
    }
  }

  // The kernel with this call's addresses and numbers.
  static Kernel bound(const Launch& launch, PyObject* args, const Buffers& buffers) {
    Kernel kernel = launch.kernel;
    for (int n = 0; n < kernel.operand_count; ++n) {
      Operand& operand = kernel.operands[n];
      if (operand.kind != KIND_POSITION)
        operand.address =
            Int(buffers.pointers[operand.buffer] + operand.address * item_size(operand.kind));
    }
    for (int n = 0; n < kernel.constant_count; ++n) {
      if (kernel.constant_arguments[n] < 0) continue;
      PyObject* number = PyTuple_GetItem(args, kernel.constant_arguments[n]);
      switch (Type(kernel.constant_types[n])) {
#define X(NAME, T) \
  case TYPE_##NAME: set_constant<T>(kernel.constants[n], number); break;
        DVM_TYPES(X)
#undef X
      }
    }
    return kernel;
  }

  void run_plan_on_cpu(const Plan& plan, PyObject* args, const Buffers& buffers) const {
    for (const Stack& stack : plan.stacks) {
      for (const Launch& launch : stack) {
        const Kernel kernel = bound(launch, args, buffers);
        const CpuMachine& machine = selected_cpu_machine();
        const CpuBuild build = launch.cpu_build.find(machine, kernel, specialize.get());
        Fault status;
        Py_BEGIN_ALLOW_THREADS
        status = run_on_cpu(machine, kernel, build);
        Py_END_ALLOW_THREADS
        if (status == FAULT_DIVISION) fail(PyExc_RuntimeError, "ZeroDivisionError");
        if (status == FAULT_INDEX)
          fail(lookup_error, "Target is out of bounds, or a probability is not within [0, 1]");
        if (status == FAULT_LOOKUP) fail(lookup_error, "index out of range in self");
        if (status) fail(PyExc_RuntimeError, "not enough memory for the CPU machine's registers");
      }
    }
  }

  static void run_plan_on_cuda(const Plan& plan, PyObject* args, const Buffers& buffers,
                               CudaQueue& queue) {
    for (const Stack& stack : plan.stacks) {
      const bool together = stack.size() > 1 && queue.has_stack_machine(plan.stack_machine);
      for (const Launch& launch : stack) {
        const Kernel kernel = bound(launch, args, buffers);
        if (!together || !queue.stack(kernel, plan.stack_machine))
          queue.launch(kernel, launch.cuda_function, launch.own_build);
      }
      queue.flush(plan.stack_machine);
    }
  }

  static void run_batch_on_cuda(const Call* first, const Call* last, const CudaQueue& queue) {
    std::vector<Kernel> kernels;
    kernels.reserve(last - first);
    for (const Stack& stack : first->plan->stacks) {
      for (const Launch& launch : stack) {
        kernels.clear();
        for (const Call* call = first; call < last; ++call)
          kernels.push_back(bound(launch, call->args.get(), call->buffers));
        queue.launch_batch(kernels, launch.cuda_function, launch.batch_build);
      }
    }
  }
};

struct LauncherObject {
  PyObject_HEAD
  Launcher* launcher;
};

Launcher*& launcher_of(PyObject* self) { return reinterpret_cast<LauncherObject*>(self)->launcher; }

PyObject* launcher_new(PyTypeObject* type, PyObject* args, PyObject*) {
  return guarded([&] {
    const char* kinds;
    PyObject *make_plan, *fall_back, *allocate, *current_stream = Py_None, *specialize = Py_None;
    unsigned long long context = 0;
    int starts_early = 0;
    if (!PyArg_ParseTuple(args, "sOOO|OKOp", &kinds, &make_plan, &fall_back, &allocate,
                          &current_stream, &context, &specialize, &starts_early))
      throw PythonError{};
    if (context) link_cuda();
    std::unique_ptr<Launcher> launcher(new Launcher{kinds,
                                                    borrow(make_plan),
                                                    borrow(fall_back),
                                                    borrow(allocate),
                                                    borrow(current_stream),
                                                    borrow(specialize),
                                                    reinterpret_cast<void*>(context),
                                                    bool(starts_early),
                                                    {}});
    PyObject* self = checked(PyType_GenericAlloc(type, 0));
    launcher_of(self) = launcher.release();
    return self;
  });
}

void launcher_free(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  delete launcher_of(self);
  PyObject_Free(self);
  Py_DECREF(type);
}

PyObject* launcher_call(PyObject* self, PyObject* args, PyObject*) {
  return guarded([&] { return launcher_of(self)->call(args); });
}

PyObject* launcher_plan_count(PyObject* self, PyObject*) {
  return PyLong_FromSize_t(launcher_of(self)->plans.size());
}

PyMethodDef launcher_methods[] = {
    {"plan_count", launcher_plan_count, METH_NOARGS, "How many plans are cached."}, {}};

PyType_Slot launcher_slots[] = {{Py_tp_new, reinterpret_cast<void*>(launcher_new)},
                                {Py_tp_dealloc, reinterpret_cast<void*>(launcher_free)},
                                {Py_tp_call, reinterpret_cast<void*>(launcher_call)},
                                {Py_tp_methods, launcher_methods},
                                {}};

PyType_Spec launcher_spec = {"dvm_graph_fusion._targets._native.Launcher", sizeof(LauncherObject),
                             0, Py_TPFLAGS_DEFAULT, launcher_slots};

}  // namespace

void add_launcher(PyObject* module) {
  const Object bases = own(PyTuple_Pack(2, PyExc_IndexError, PyExc_RuntimeError));
  lookup_error = checked(
      PyErr_NewException("dvm_graph_fusion._targets._native.OutOfRange", bases.get(), nullptr));
  if (PyModule_AddObjectRef(module, "OutOfRange", lookup_error) ||
      PyModule_AddObjectRef(module, "Launcher", own(PyType_FromSpec(&launcher_spec)).get()) ||
      PyModule_AddIntConstant(module, "MAX_PLANS", MAX_PLANS))
    throw PythonError{};
}
