from hashlib import sha1

import pipeline as wp


class deduplicate(wp.Stage):
    """Drops a sample if its `field` has the same bytes as a recent sample with a different key."""

    def __init__(self, field, remember=1000):
        self.field, self.remember = field, remember

    def run(self, items, context):
        first = context.state  # maps each digest to the first key seen with it, oldest first
        for item in items:
            samples = item if isinstance(item, list) else [item]
            keyed = ((s, sha1(s[self.field]).hexdigest(), s["__key__"]) for s in samples)
            kept = [s for s, digest, key in keyed if first.setdefault(digest, key) == key]
            context.drop("copy", samples=len(samples) - len(kept))
            while len(first) > self.remember:
                del first[next(iter(first))]
            if kept:
                yield kept if samples is item else item

    def restore_sample(self, sample):
        return sample

    def merge_states(self, states):
        return {digest: key for state in states for digest, key in state.items()}
