"""Which launches of a plan wait for which."""

from collections import defaultdict

from .plan import Launch, Plan


def waves(plan: Plan) -> list[list[Launch]]:
    """Each launch is in the wave just after the last that it waits for.

    A schedule gives each kernel that writes a buffer its own part of it. So only a patch waits
    for other stores.
    """
    donors = {allocation.buffer: allocation.donor for allocation in plan.allocations}
    written: dict[int, int] = defaultdict(int)
    read: dict[int, int] = defaultdict(int)
    members: dict[int, list[Launch]] = defaultdict(list)
    for launch in plan.launches:
        buffers = [access.buffer for access in launch.kernel.accesses]
        stores, loads = buffers[: len(launch.kernel.stores)], buffers[len(launch.kernel.stores) :]
        overwritten = [donors[buffer] for buffer in stores if donors[buffer] >= 0]
        awaited = buffers if any(store.is_patch for store in launch.kernel.stores) else loads
        wave = 1 + max([0, *(written[n] for n in awaited), *(read[n] for n in overwritten)])
        written.update({buffer: max(written[buffer], wave) for buffer in stores})
        read.update({buffer: max(read[buffer], wave) for buffer in loads})
        members[wave].append(launch)
    return [members[number] for number in sorted(members)]
