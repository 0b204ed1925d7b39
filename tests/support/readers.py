"""Runs a cluster's readers in one process, because starting a process for each is too slow."""

from pipeline.chain.links import decide
from pipeline.chain.position import Position
from pipeline.interop.linking import link_up, stages_of
from pipeline.runtime.context import Environment, open_chain


def decisions_of(data):
    return decide(link_up(stages_of(data)))


def reader_at(data, position, decisions=None):
    return iter(open_chain(link_up(stages_of(data)), Environment(position, decisions=decisions)))


def readers(data, nodes, ranks_per_node, workers):
    """Returns each reader's stream, ordered by rank and then by worker."""
    world_size = nodes * ranks_per_node
    decisions = decisions_of(data)
    return [
        reader_at(data, Position(rank, world_size, ranks_per_node, worker, workers), decisions)
        for rank in range(world_size)
        for worker in range(workers)
    ]
