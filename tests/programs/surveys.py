"""Surveys many chains on three ranks with `group=`, and on the first rank alone.

Arguments: the output folder, and the URL of a server with the data of `write_everything`.
"""

import sys

import torch.distributed as dist
import webdataset as wds

import pipeline as wp
from tests.programs import finish
from tests.support.chains import is_not_third, roll
from tests.support.data import RECORD_FIELDS, TABLE, samples_of
from tests.support.random_jobs import delay


def is_lucky(sample):
    return sample["roll"] < 80


def fails_at(key):
    class Local(Exception):  # a local class cannot be pickled
        pass

    def check(sample):
        if sample["__key__"] == key:
            raise Local("as planned")
        return sample

    return wds.map(check)


def cases(url):
    """Returns chains by name, each with the arguments for its survey."""
    urls = {"a": f"{url}/a/{{000..004}}.tar", "b": f"{url}/b/{{000..001}}.tar"}

    def tars(name, *stages, **options):
        return samples_of(urls[name], *stages, **options)

    def mixed(a, b, *stages, **options):
        return wds.DataPipeline(wp.mix({"a": a, "b": b}, {"a": 1, "b": 3}, **options), *stages)

    def with_reader(*stages):
        return wds.DataPipeline(wp.shards(urls["a"]), wp.split(byte_ranges=True), *stages)

    def one_of_a(sample):
        return sample["__source__"] == "a" or sample["__key__"].endswith("1")

    def anew(sample):
        return {"jpg": sample["jpg"]}

    third = wds.select(is_not_third)
    rare = (wp.map_samples(roll), wds.select(is_lucky))
    lists = wds.DataPipeline(
        wp.walk_index(f"{url}/lists/root.json"), wp.read_records(RECORD_FIELDS)
    )
    parts = wp.shards(f"{url}/hub/data/train-{{00000..00002}}-of-00003.parquet")
    embedded = wds.DataPipeline(parts, wp.read_records())
    scores = wp.join(f"{url}/scores/{{shard}}.parquet", missing="drop")
    shards = mixed(*(wp.shards(urls[name]) for name in "ab"), wp.split(), wp.read_tars())
    ramp = wp.mix({"a": tars("a"), "b": tars("b", third)}, {"a": 1, "b": [(50, 0), (60, 1)]})
    broken = wp.shards(f"{url}/broken/{{0..1}}.tar")
    stock = wds.SimpleShardList(f"{sys.argv[1]}/b/{{000..001}}.tar"), wds.tarfile_to_samples()
    return {
        "a part": (tars("a", wp.shuffle(5)), {"n": 23}),
        "the whole": (tars("a"), {"n": 41}),
        "exactly the whole": (tars("a"), {"n": 40}),
        "filters": (mixed(tars("a", third), tars("b", *rare), wds.select(one_of_a)), {"n": 60}),
        "by source": (mixed(tars("a"), tars("b", passes=1)), {"n": 70, "by": "__source__"}),
        "changing weights": (wds.DataPipeline(ramp, wds.select(one_of_a)), {"n": 40}),
        "until one ends": (mixed(tars("a"), tars("b", third, passes=1), on_end="stop"), {}),
        "nested": (mixed(mixed(tars("a"), tars("b")), tars("b")), {"n": 50, "by": "__source__"}),
        "mix of shards": (shards.compose(wds.select(one_of_a)), {"n": 30, "by": "__source__"}),
        "functions": (tars("a", wds.decode()), {"n": 30, "by": lambda s: s["json"]["number"] % 3}),
        "scan": (with_reader(wp.read_addresses(scan=True), wp.map_samples(roll)), {"by": "roll"}),
        "sidecars": (with_reader(wp.read_addresses(), third, wp.fetch()), {"n": 20}),
        "lists": (lists, {"n": 15}),
        "parquet": (embedded, {"n": 9}),
        "joined": (tars("a", scores, wds.select(lambda s: s["score"] == 4)), {"n": 20}),
        "loose files": (wds.DataPipeline(wp.files(f"{sys.argv[1]}/loose"), wp.fetch()), {"n": 9}),
        "gzip": (samples_of(f"{url}/gz/{{000..001}}.tgz", third), {"n": 9}),
        "skipped damage": (wds.DataPipeline(broken, wp.read_tars(handler=lambda e: True)), {}),
        "an error that is not reached": (tars("a", fails_at("a1-13")), {"n": 8}),
        "a user's stage": (tars("a", delay(3)), {"n": 20}),
        "no addresses": (tars("a", wds.map(anew), wp.map_samples(roll)), {"by": "roll"}),
        "stock": (wds.DataPipeline(*stock), {"n": 9}),
        "error: damage": (wds.DataPipeline(broken, wp.read_tars()), {}),
        "error: missing": (samples_of(f"{url}/a/{{004..005}}.tar"), {}),
        "error: a function": (tars("a", fails_at("a1-3")), {}),
        "error: in a user's stage": (tars("a", fails_at("a1-3"), delay(1)), {}),
        "error: no sizes": (tars("a"), {"size": "png"}),
        "error: nothing passes": (tars("a", wds.select(lambda sample: False)), {}),
    }


def outcome(data, **options):
    try:
        return repr(sorted(vars(wp.survey(data, **options)).items()))
    except Exception as error:
        return f"error: {error}"


def main(url):
    dist.init_process_group("gloo")
    world = dist.group.WORLD
    rank = dist.get_rank()
    results = {"alone": {}, "shared": {}}
    for name, (data, options) in cases(url).items():
        if rank == 0:
            results["alone"][name] = outcome(data, **options)
        results["shared"][name] = outcome(data, **options, group=world)
    pair = dist.new_group([0, 2])
    results["pair"] = outcome(cases(url)["a part"][0], n=23, group=pair)

    def large(reader):
        storage = {"headers": {"x-reader": f"{reader} {rank}"}}
        return samples_of(f"{url}/large/{{000..005}}.tar", storage=storage)

    wp.survey(large("survey"), group=world)
    loader = wp.Loader(
        large("loader").compose(wp.bucket(TABLE, 2, sync=True)), steps=4, group=world
    )
    results["shapes"] = [batch[0]["__bucket__"] for batch in loader]
    finish(results)


if __name__ == "__main__":
    main(sys.argv[2])
