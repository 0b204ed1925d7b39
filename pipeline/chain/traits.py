"""`Traits`: the facts about a stage that the rest of its chain relies on."""

from dataclasses import dataclass, replace

# The kinds of item. After a user's function the kind is unknown, and is checked as items arrive.
SHARDS = "shards"
SAMPLES = "samples"
BATCHES = "batches"
UNKNOWN = "unknown"
NOTHING = "nothing"

EVERY_READER = ("ranks", "workers")


@dataclass(frozen=True, kw_only=True)
class Traits:
    """The facts about a stage that other stages, the chain checks and Loader rely on.

    A stage takes the nearest of the presets below, and changes what differs with `replace`.
    """

    # These have no default, because a wrong one would give wrong data without an error.
    takes: str | None  # None if it takes anything, NOTHING if it is a source
    yields: str | None  # None if it yields the kind that it takes
    reorders: bool  # it may drop or reorder items
    holds: bool  # it has a buffer, so the stages before it must be able to restore
    is_surveyed: bool  # False if a survey leaves it out
    keeps_sizes: bool  # a survey finds the same sizes with or without it

    has_payload: bool | None = None  # whether its samples have their bytes; None if unchanged
    may_add_payload: bool = False  # it reads columns, which may turn out to hold bytes
    fetches: tuple[str, ...] = ()  # the path fields that it loads; "" stands for the address
    decodes: bool = False  # it needs an image or a clip in each sample
    further_images: str = ""  # the field or the pattern of images that a sample may lack
    batch_size: str = ""  # "per rank" or "global", if it makes batches
    packs: bool = False  # it fills batches up to a budget, so their lengths vary
    expands: bool = False  # it makes parts of samples, and takes them back if they must re-enter
    needs_only_headers: bool = False  # it never looks at the rest of an image
    converts: bool = False  # it yields one batch for each list of samples that was not packed
    maps: bool = False  # it is a stock stage that yields one item for each, of whatever kind
    may_leave_out: bool = False  # such a stage may also yield nothing for an item
    stacks: bool = False  # it makes one tensor of each field of a batch
    reads_whole_shards: bool = False  # it reads all of a shard, even to keep every n-th sample
    needs_keys: bool = False  # it looks samples up by their `__key__`
    slice_samples: int = 0  # the size of the slices that the user has asked for
    splits: tuple[str, ...] = ()  # among "ranks", "workers" or both
    keeps_in_step: str = ""  # its name in errors, if it gives all ranks the same batch shape
    may_regroup: bool = False  # it is a user's stage, which may hold, merge, divide or drop items
    runs_users_code: bool = False  # which may drop items, and may change without a trace
    differs_by_reader: bool = False  # readers get different output, so no split may follow
    ties_to_nodes: bool = False  # it assigns data to nodes, so a resume needs the same layout
    is_stock: bool = False  # it is unaware of passes, and of the rank given to Loader
    is_endless: bool = False
    fixed_order: str = ""  # names the order, if it is a source that every epoch reads alike
    unpacks_tars: bool = False  # it is a stock stage after which the items are no longer shards
    has_schedule: bool = False  # the shares of its sources change over time
    why_not_resumable: str = ""  # why a chain with this stage cannot resume, and the remedy
    why_not_restorable: str = ""  # why a buffer after this stage cannot be saved, and the remedy

    @property
    def reads(self) -> bool:
        """Whether samples enter the chain here."""
        return self.yields == SAMPLES and self.takes in (SHARDS, NOTHING)

    @property
    def follows_schedule(self) -> bool:
        """Whether it keeps ranks in step by a schedule, which starts again with every epoch."""
        return bool(self.keeps_in_step) and not self.splits

    @property
    def splits_late(self) -> bool:
        return bool(self.splits) and self.takes == BATCHES


# The first stage of a chain.
SOURCE_TRAITS = Traits(
    takes=NOTHING, yields=SHARDS, reorders=False, holds=False, is_surveyed=True, keeps_sizes=False
)
# Turns shards into samples, and holds the shards that are open.
READER_TRAITS = Traits(
    takes=SHARDS,
    yields=SAMPLES,
    reorders=False,
    holds=True,
    is_surveyed=True,
    keeps_sizes=True,
    has_payload=False,
    reads_whole_shards=True,
)
# Changes each item by itself, and keeps nothing.
MAP_TRAITS = Traits(
    takes=None, yields=None, reorders=False, holds=False, is_surveyed=True, keeps_sizes=False
)
# Changes samples one by one, also inside batches.
CONVERTER_TRAITS = replace(MAP_TRAITS, converts=True)
# Yields its items unchanged, through a buffer.
HOLDER_TRAITS = Traits(
    takes=None,
    yields=None,
    reorders=True,
    holds=True,
    is_surveyed=False,
    keeps_sizes=True,
    needs_only_headers=True,
)
# Sorts samples into batches, through a buffer.
BATCHER_TRAITS = Traits(
    takes=SAMPLES, yields=BATCHES, reorders=True, holds=True, is_surveyed=False, keeps_sizes=False
)
