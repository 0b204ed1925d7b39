from itertools import chain

import pipeline as wp


class pair_up(wp.Stage):
    """Batches of two samples with the same `label(sample)`, from samples or from batches."""

    def __init__(self, label):
        self.label = label

    def run(self, items, context):
        new, single = context.buffer("new"), context.buffer("single")
        for item in chain([[]], items):  # first, what a resume has put back in `new`
            for sample in item if isinstance(item, list) else [item]:
                new.append(sample)
            while new:
                labels, sample = [self.label(other) for other in single], new.pop(0)
                if self.label(sample) in labels:
                    yield [single.pop(labels.index(self.label(sample))), sample]
                else:
                    single.append(sample)
        while single:
            single.pop()
            context.drop("no mate")

    def restore_sample(self, sample):
        return sample
