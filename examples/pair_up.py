from itertools import chain

import pipeline as wp


class pair_up(wp.Stage):
    """Yields pairs of samples with the same `label(sample)`. It takes samples or batches."""

    def __init__(self, label):
        self.label = label

    def run(self, items, context):
        new, single = context.buffer("new"), context.buffer("single")
        for item in chain([[]], items):  # the empty item first drains what a resume put in `new`
            for sample in item if isinstance(item, list) else [item]:
                new.append(sample)
            while new:
                sample = new.pop(0)
                labels = [self.label(other) for other in single]
                if self.label(sample) in labels:
                    yield [single.pop(labels.index(self.label(sample))), sample]
                else:
                    single.append(sample)
        while single:
            single.pop()
            context.drop("no mate")

    def restore_sample(self, sample):
        return sample
