"""Runs a cluster's readers in one process, because starting a process for each is too slow."""

from pipeline.core.context import Environment
from pipeline.core.position import Position
from pipeline.core.stream import open_chain
from pipeline.interop.linking import link_up, stages_of


def reader_at(data, position):
    return iter(open_chain(link_up(stages_of(data)), Environment(position)))


def readers(data, nodes, ranks_per_node, workers):
    """Returns each reader's stream, ordered by rank and then by worker."""
    world_size = nodes * ranks_per_node
    return [
        reader_at(data, Position(rank, world_size, ranks_per_node, worker, workers))
        for rank in range(world_size)
        for worker in range(workers)
    ]
