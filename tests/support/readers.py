"""Every reader of a cluster in one process, for layouts too many to start as processes."""

from pipeline.core.context import Environment
from pipeline.core.position import Position
from pipeline.core.stream import open_chain
from pipeline.interop.linking import link_up, stages_of


def reader_at(data, position):
    return iter(open_chain(link_up(stages_of(data)), Environment(position)))


def readers(data, nodes, ranks_per_node, workers):
    """Each reader's stream, rank by rank."""
    world_size = nodes * ranks_per_node
    return [
        reader_at(data, Position(rank, world_size, ranks_per_node, worker, workers))
        for rank in range(world_size)
        for worker in range(workers)
    ]
