"""Random functions over views, broadcasts and reductions, to find what examples would miss."""

import random

import torch

SHAPES = [(4, 6), (2, 3, 4), (2, 2, 6), (24,), (6, 4), (4, 1, 6), (2, 1, 3, 4), (1, 24)]


def _operand(choose, shape, dtype):
    """A tensor that broadcasts to ``shape``, in some layout."""
    shape = [size if choose.random() < 0.7 else 1 for size in shape[choose.choice([0, 0, 1]) :]]
    order = (
        choose.sample(range(len(shape)), len(shape)) if choose.random() < 0.4 else range(len(shape))
    )
    step = choose.choice([1, 1, 2])
    whole = torch.randn([shape[dim] * step + step - 1 for dim in order]).to(dtype).to("npu")
    part = whole[tuple(slice(0, shape[dim]) for dim in order)]
    return part.permute([list(order).index(dim) for dim in range(len(shape))])


def _unary_step(choose, x):
    dims = choose.sample(range(x.dim()), choose.randint(1, x.dim())) if x.dim() else []
    keep, order = choose.random() < 0.5, choose.sample(range(x.dim()), x.dim())
    shape = choose.choice([s for s in SHAPES if torch.Size(s).numel() == x.numel()] or [(-1,)])
    place, has_room = choose.randint(0, x.dim()), x.dim() < 5
    return choose.choice(
        [
            lambda a: a.reshape(shape),
            lambda a: a.reshape(shape),
            lambda a: a.permute(order),
            lambda a: a.unsqueeze(place) if has_room else a.squeeze(),
            lambda a: a.expand(2, *a.shape) if has_room else a.squeeze(),
            lambda a: a.sum(dims, keep),
            lambda a: a.mean(dims, keep),
            lambda a: a.amax(dims, keep),
            lambda a: a.softmax(-1),
            lambda a: a - a.amin(dims, True),
            lambda a: (a > 0).reshape(shape).where(a.reshape(shape) > 1, False) * 2.0,
            lambda a: torch.where(a > 0, a, 0.5),
            lambda a: 1 - a.abs(),
            lambda a: a.sigmoid() / a.numel(),
        ]
    )


def random_graph(seed):
    """A function and its arguments."""
    choose = random.Random(seed)
    torch.manual_seed(seed)
    args = [_operand(choose, choose.choice(SHAPES), torch.float32)]
    steps, x = [], torch.empty(args[0].shape)
    for _ in range(choose.randint(2, 7)):
        if choose.random() < 0.35:
            args.append(_operand(choose, x.shape, choose.choice([torch.float32, torch.float16])))
            op = choose.choice([torch.add, torch.mul, torch.maximum])
            last = len(args) - 1
            steps.append(lambda a, args, op=op, n=last: op(a, args[n]))
        else:
            step = _unary_step(choose, x)
            steps.append(lambda a, args, step=step: step(a))
        x = steps[-1](x, [torch.empty(arg.shape) for arg in args])
    returned = choose.sample(range(len(steps)), 2)

    def function(*args):
        results = [args[0]]
        for step in steps:
            results.append(step(results[-1], args))
        return [results[-1] + 1, *(results[n + 1] for n in returned)]

    return function, args


def _repeated(step, times=60):
    def function(x, *others):
        for number in range(times):
            x = step(x, others[number % len(others)], number)
        return x

    return function


def _shares(*tensors):
    parts = [tensor.abs() for tensor in tensors]
    total = sum(parts)
    return [part / total for part in parts]


def long_graphs():
    """Functions, with their arguments, whose one region is too long for one DVM kernel."""

    def tensors(dtype, count):
        """The first is whole, and the others broadcast or are strided."""
        made = [
            (torch.randn(2, 3, 2, 3, 2, 16) * 3).to(dtype).to("npu")[..., :8] for _ in range(count)
        ]
        cuts = [(), (slice(1), slice(None)) * 3, (slice(None), slice(1)) * 3]
        return [tensor[cuts[number % 3]] for number, tensor in enumerate(made)]

    def choose(x, y, n):
        return torch.where(x > y, x - n, y + x)

    yield _shares, [torch.randn(64, 500).to("npu") for _ in range(85)]
    yield _shares, tensors(torch.float32, 70)
    yield _repeated(lambda x, y, n: (n - x).sigmoid(), 120), tensors(torch.float32, 2)
    yield _repeated(lambda x, y, n: (3 / x).round().sqrt().log().floor()), tensors(torch.float32, 2)
    yield (
        _repeated(lambda x, y, n: (x / y).maximum(y).ceil() * y, 120),
        tensors(torch.float32, 1) * 2,
    )
    yield _repeated(lambda x, y, n: x.abs() ** y.sigmoid() + 1), tensors(torch.float32, 4)
    yield _repeated(lambda x, y, n: (x * y).half().float().clamp(-1, 1)), tensors(torch.float32, 9)
    yield _repeated(lambda x, y, n: x + y - x.mean((0, 2, 4), True)), tensors(torch.float32, 4)
    yield _repeated(lambda x, y, n: (x ^ y) | ~x & y), [t > 0 for t in tensors(torch.float32, 4)]
    yield _repeated(lambda x, y, n: (x + y).long().bool().int()), tensors(torch.int32, 4)
    for dtype in (torch.float32, torch.int32, torch.int64):
        yield _repeated(choose), tensors(dtype, 7)
