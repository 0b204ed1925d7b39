from itertools import accumulate, chain

import pipeline as wp


class pack_tokens(wp.Stage):
    """Packs samples or batches into batches whose `tokens(sample)` add up to at most `budget`."""

    def __init__(self, budget, tokens):
        self.budget, self.tokens = budget, tokens

    def run(self, items, context):
        held = context.buffer("held")
        for item in chain([[]], items):  # the empty item first drains what a resume put in `held`
            for sample in item if isinstance(item, list) else [item]:
                if self.tokens(sample) <= self.budget:
                    held.append(sample)
                else:
                    context.drop("too long")
            while sum(map(self.tokens, held)) > self.budget:
                totals = list(accumulate(map(self.tokens, held)))
                yield [held.pop(0) for total in totals if total <= self.budget]
        if held:
            yield [held.pop(0) for _ in range(len(held))]

    def restore_sample(self, sample):
        return sample
