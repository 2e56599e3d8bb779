"""What ``report()`` says of the calls since it was cleared."""

import dvm_graph_fusion as dvm


def replays():
    return sum(one.replayed for one in dvm.report().callables)


def why_not():
    """The reasons for the calls that were not replayed."""
    return "\n".join(reason.detail for one in dvm.report().callables for reason in one.reasons)
