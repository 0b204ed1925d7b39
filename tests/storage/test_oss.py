"""OSS through its S3 interface, against a server that enforces Alibaba's documented rules."""

import pytest
import webdataset as wds

import pipeline as wp
from tests.support.data import in_order, keys, samples_of, write_shards
from tests.support.oss import Oss


def test_oss_is_addressed_and_ranged_by_its_rules(tmp_path):
    every = write_shards(tmp_path / "photos", [20, 1], padding=50_000)
    with Oss(tmp_path, key="one") as oss:
        assert keys(in_order("oss://photos/{000..001}.tar", oss.storage)) == every
        assert not oss.violations
        with pytest.raises(wp.PipelineError, match="SecondLevelDomainForbidden"):
            list(in_order("s3://photos/000.tar", oss.storage))


def test_oss_variables_apply_and_aws_ones_never_do(tmp_path, monkeypatch):
    every = write_shards(tmp_path / "photos", [3])
    with pytest.raises(wp.PipelineError, match="OSS_ENDPOINT"):
        list(in_order("oss://photos/000.tar"))
    with Oss(tmp_path, key="from-variables") as oss:
        route = {"config_kwargs": oss.storage["config_kwargs"]}
        monkeypatch.setenv("OSS_ENDPOINT", oss.storage["endpoint_url"])
        with pytest.raises(wp.PipelineError, match="OSS_ACCESS_KEY_ID"):
            list(in_order("oss://photos/000.tar", route))
        monkeypatch.setenv("OSS_ACCESS_KEY_ID", "from-variables")
        monkeypatch.setenv("OSS_ACCESS_KEY_SECRET", "dummy")
        assert keys(in_order("oss://photos/000.tar", route)) == every


def test_two_sources_with_their_own_endpoints_and_keys(tmp_path):
    every = [
        key for name in "ab" for key in write_shards(tmp_path / name / "photos", [4], name=name)
    ]
    with Oss(tmp_path / "a", key="one") as a, Oss(tmp_path / "b", key="two") as b:
        sources = {
            oss.key: samples_of("oss://photos/000.tar", passes=1, storage=oss.storage)
            for oss in (a, b)
        }
        assert sorted(keys(wp.Loader(wds.DataPipeline(wp.mix(sources)), num_workers=2))) == every
    assert not a.violations + b.violations
