"""The launch path under stress: bad bytecode, threads, streams, forks, limits and caches."""

import gc
import multiprocessing
import os
import random
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait

import pytest
import torch
import torch.nn.functional as F
from support import DEVICES, H100, Fused, assert_same, sample

from dvm_graph_fusion._compiler.bytecode import KernelRecord, Register
from dvm_graph_fusion._compiler.plan import Planner
from dvm_graph_fusion._compiler.schedule import schedule
from dvm_graph_fusion._ir.dtypes import FLOAT32
from dvm_graph_fusion._targets import target_for
from dvm_graph_fusion._targets.cpu.target import CpuRunner
from dvm_graph_fusion._targets.extension import native


def norm(x, weight):
    return F.layer_norm(x, weight.shape, weight).sum(0)


def planned(function, *args):
    """A runner, the plan that it made, and a way to launch another plan in its place."""
    runner = CpuRunner(Fused(function, *args).programs[0])
    plan = runner._make_plan(*args)

    def launch(code):
        runner._make_plan = lambda *_: (plan[0], [[(code, 0)]], plan[2])
        return runner.launcher()(*args)

    return plan[1][0][0][0], launch


def patched(code, at, replacement):
    return code[:at] + replacement + code[at + len(replacement) :]


def with_field(name, value, part=lambda kernel: kernel):
    def damage(code):
        kernel = KernelRecord.from_buffer_copy(code)
        setattr(part(kernel), name, value)
        return bytes(kernel)

    return damage


def first_operand(name, value):
    return with_field(name, value, lambda kernel: kernel.operands[0])


def first_instruction(*fields):
    def damage(code):
        kernel = KernelRecord.from_buffer_copy(code)
        kernel.code[0] = fields
        return bytes(kernel)

    return damage


def register(number):
    return Register(FLOAT32, number).encode()


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda code: code[:-8], "wrong length"),
        (with_field("mode", 7), "unknown mode"),
        (with_field("tile_lanes", 0), "an empty tile"),
        (with_field("lanes", 511), "out of bounds"),
        (first_operand("address", 1), "out of bounds"),
        (first_operand("buffer", 99), "unknown buffer"),
        (first_operand("kind", 99), "unknown dtype"),
        (first_operand("lane_stride", -1), "out of bounds"),
        (first_instruction(999, 0, 0, 0, 0, 0), "unknown opcode"),
        (first_instruction(0, 0, register(1023), 0, 1, 0), "no such register"),
        (first_instruction(0, 0, register(0), 0, 19, 0), "no such operand"),
        (first_instruction(1, 0, 0, register(0), 0, 0), "unset"),
        (first_instruction(3, 0, 0, 0, 0, 0), "an end without a loop"),
    ],
)
def test_malformed_bytecode_is_refused(damage, problem):
    x = sample((40,))
    code, launch = planned(torch.exp, x)
    assert_same(launch(code), x.exp())
    with pytest.raises(ValueError, match=problem):
        launch(damage(code))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: (x * n).softmax(1),
        lambda x, n: (x.long() // n).sum(0),
        lambda x, n: (x[:, :40] + x.index_select(1, n[:40])).softmax(1),
        lambda x, n: x.t().index_select(0, n[:40]).exp(),
        lambda x, n: (x.flip(0, 1).double() * n).prod(0),
        lambda x, n: (x.view(torch.int32).flip(1) >> n).to(torch.float8_e5m2),
    ],
)
def test_randomly_damaged_bytecode_is_refused_or_harmless(function):
    """The sanitizer session is what shows that the accepted ones stay in bounds."""
    code, launch = planned(function, sample((7, 48)), torch.arange(1, 49))
    interesting = [at for at, byte in enumerate(code) if byte and byte != 255]
    generator, refused = random.Random(0), 0
    for _ in range(3000):
        at = generator.choice(interesting) + generator.choice([0, 0, 0, 1, -1])
        byte = generator.choice([0, 1, 2, 3, 0x20, 0x70, generator.randrange(256)])
        try:
            launch(patched(code, max(at, 0), bytes([byte])))
        except (ValueError, IndexError, RuntimeError):
            refused += 1
    assert 1000 < refused < 3000


@pytest.mark.parametrize("shape", [(3, 5), (4000, 768), (64, 50_257), (2, 3_000_000)], ids=str)
def test_cuda_plans_pass_the_verifier_without_a_gpu(shape):
    def function(x, weight):
        chosen = torch.where(x > 0, x * x, weight).maximum(weight)
        return chosen.softmax(1), (x / weight).sum(0), (x > weight).sum(), 1 - x.amax(1)

    args = [torch.empty(size, dtype=torch.bfloat16, device="meta") for size in (shape, shape[1:])]
    (program,) = Fused(function, *args).programs
    launches = Planner(schedule(program), H100).plan(args).launches
    assert all(
        "DVM_STEPS" in native().verify(one.bytecode, True, [2**40] * 200) for one in launches
    )


def test_wrong_arguments_are_a_clear_error():
    x = sample((4,))
    (region,) = Fused(torch.exp, x).regions
    for wrong in (sample((5,)), x.half()):
        with pytest.raises(ValueError, match=r"argument 0 of dvm_\w+ must have"):
            region._run(wrong)
    with pytest.raises(TypeError, match="takes 1 arguments"):
        region._run()


@pytest.mark.parametrize("device", DEVICES)
def test_many_threads_and_streams(device):
    weight = sample((200,), device=device)
    fused = Fused(norm, sample((9, 200), device=device), weight, dynamic=True)

    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            for rows in range(2 + seed, 400, 7):
                x = sample((rows, 200), device=device)
                torch.testing.assert_close(
                    fused(x, weight),
                    norm(x.double(), weight.double()).float(),
                    rtol=1e-5,
                    atol=1e-4,
                )

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


def test_a_forked_worker():
    args = sample((3000, 200)), sample((200,))
    fused = Fused(norm, *args)
    expected = fused(*args)

    def work():
        torch.set_num_threads(1)  # as a DataLoader does: OpenMP's threads do not survive a fork
        sys.exit(0 if torch.equal(fused(*args), expected) else 1)

    worker = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    worker.start()
    worker.join(120)
    assert worker.exitcode == 0


def test_a_fork_while_another_thread_compiles(monkeypatch):
    x, parent = sample((9,)), os.getpid()
    is_compiling, may_go_on = threading.Event(), threading.Event()

    def held_up(runner, make=CpuRunner.callable):
        if os.getpid() == parent:
            is_compiling.set()
            may_go_on.wait()
        return make(runner)

    def work():
        torch.set_num_threads(1)
        sys.exit(0 if torch.equal(Fused(torch.neg, x)(x), -x) else 1)

    monkeypatch.setattr(CpuRunner, "callable", held_up)
    with ThreadPoolExecutor() as pool:
        pool.submit(Fused, torch.abs, x)
        assert is_compiling.wait(60)
        worker = multiprocessing.get_context("fork").Process(target=work, daemon=True)
        worker.start()
        worker.join(30)
        may_go_on.set()
    assert worker.exitcode == 0


@pytest.mark.parametrize("device", DEVICES)
def test_out_of_memory_is_torchs_own_error(device):
    x = torch.ones(1, device=device).expand(2**18, 2**18 + 2**17)
    with pytest.raises(RuntimeError) as eager:
        x + 1
    with pytest.raises(eager.type, match="allocate"):
        Fused(lambda x: x + 1, x)(x)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_more_than_two_to_the_31_elements(device):
    def function(x):
        flipped = ~x
        return flipped, flipped.view(-1, 2**20).any(1), flipped.view(-1, 2**20).any(0)

    x = torch.ones(2**31 + 2**20, dtype=torch.bool, device=device)
    x[-5] = False
    fused = Fused(function, x)
    flipped, rows, columns = fused(x)
    assert (rows.nonzero().item(), columns.nonzero().item()) == (2048, 2**20 - 5)
    assert flipped[-6:].tolist() == [False, True, False, False, False, False]
    assert fused.launches


def resident_megabytes():
    gc.collect()
    with open("/proc/self/statm") as status:
        return int(status.read().split()[1]) * 4096 / 2**20


@pytest.mark.slow
def test_memory_stays_flat_over_100_000_shapes():
    memory = torch.ones(1000)
    fused = Fused(lambda x: x * 2, memory[:35].view(5, 7), dynamic=True)
    for number in range(100_000):
        if number == 5000:
            before = resident_megabytes()
        fused(
            memory.as_strided(
                (2 + number % 20, 2 + number // 20 % 20), (number // 400 % 16, number // 6400)
            )
        )
    assert fused.regions[0]._run.plan_count() == native().MAX_PLANS
    assert resident_megabytes() - before < 8


@pytest.mark.gpu
def test_capture_in_a_cuda_graph():
    args = sample((500, 200), device="cuda"), sample((200,), device="cuda")
    fused, graph = Fused(norm, *args), torch.cuda.CUDAGraph()
    fused(*args)
    with torch.cuda.graph(graph):
        result = fused(*args)
    args[0].normal_()
    graph.replay()
    assert torch.equal(result, fused(*args))


@pytest.mark.gpu
@pytest.mark.parametrize("length", [1001, 1 << 14])
def test_specialized_quotients_and_roots_have_eagers_bits(length):
    def floats(exponents):
        """A row has one exponent, so that all of a thread's elements may take the quick way."""
        fractions = torch.randint(1 << 23, (len(exponents), length), device="cuda")
        fractions[:, :3] = torch.tensor([0, 1, (1 << 23) - 1])
        signs = torch.randint_like(fractions, 2) << 31
        return (signs | exponents[:, None] << 23 | fractions).int().view(torch.float32)

    def function(a, b):
        return a / b, a.abs().sqrt(), b.sqrt()

    edges = [0, 1, 2, 24, 25, 26, 27, 66, 67, 68, 126, 127, 128, 185, 186, 187, 252, 253, 254, 255]
    pairs = torch.cartesian_prod(*[torch.tensor(edges, device="cuda")] * 2)
    args = [floats(exponents) for exponents in pairs.t()]
    fused, graph = Fused(function, *args), torch.cuda.CUDAGraph()
    fused(*args)
    with torch.cuda.graph(graph):  # This waits for the specialized build.
        results = fused(*args)
    graph.replay()
    assert not fused.left
    for ours, eager in zip(results, function(*args), strict=True):
        assert ((ours.view(torch.int32) == eager.view(torch.int32)) | eager.isnan()).all()
        assert torch.equal(ours.isnan(), eager.isnan())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(37, 301), (1024, 768)], ids=str)
def test_specialized_kernels_give_the_interpreters_bits(shape, dtype):
    def function(x, weight, labels):
        rows = F.gelu(F.layer_norm(x, weight.shape, weight)).softmax(1)
        whole = (x * 3).long() // 2 + labels[:, None]
        return (
            rows,
            (x.sin() * rows).sum(0),
            F.cross_entropy(x, labels),
            whole,
            x.t().contiguous() > 0,
        )

    args = [sample(size, dtype, "cuda") for size in (shape, shape[1:])]
    args.append(torch.randint(shape[1], shape[:1], device="cuda"))
    expected, hot = Fused(function, *args, specialize=False)(*args), Fused(function, *args)
    machines = target_for(args[0].device).machines
    machines.builds.clear()
    for _ in range(10):
        results = hot(*args)
        assert all(map(torch.equal, results, expected))
        wait(build for build in machines.builds.values() if isinstance(build, Future))
    assert machines.builds
    assert all(isinstance(build, int) and build for build in machines.builds.values())

    misaligned = torch.empty(args[0].numel() + 1, dtype=dtype, device="cuda")[1:].view(shape)
    assert all(map(torch.equal, hot(misaligned.copy_(args[0]), *args[1:]), expected))
