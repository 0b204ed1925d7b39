"""`decode_videos(audio=)`: alignment, formats, silence and damage."""

import io
import random
import struct

import av
import numpy as np
import pytest
import torch
import webdataset as wds

import pipeline as wp
from tests.support.breadth import LONG
from tests.support.clips import clip_bytes, decoded, mutated
from tests.support.data import assert_balanced, image_bytes
from tests.support.sound import (
    LEVEL,
    beeps,
    beeps_in,
    edit_lists,
    flash_and_beep,
    flashes_in,
    flashing,
    with_sound,
)

RATE = 16000
CONTAINERS = ["mp4", "matroska", "webm"]
TIMINGS = {
    "encoder delay": {},
    "late picture": {"picture_from": 0.4},
    "late sound": {"gaps": ((-1, 0.5),)},
    "late start": {"shift": 7.3},
    "gaps": {"gaps": ((0.3, 0.7), (1.5, 2.2))},
    "44.1 kHz": {"rate": 44100},
}


def heard(data, frames=None, fps=25, window=None, **options):
    sample = {"__key__": "a", "mp4": data, "__window__": window}
    table = wp.Buckets.exact().with_frames([frames], fps) if frames else None
    stage = wp.decode_videos(**{"start": "first", "audio": RATE, "size": table} | options)
    return next(stage(iter([sample])), None)


def assert_aligned(sample, count, fps=25):
    flashes, found = flashes_in(sample["video"], fps), beeps_in(sample["audio"], RATE)
    assert len(flashes) == count and found == pytest.approx(flashes, abs=0.003)
    assert sample["has_audio"] is True and sample["audio"].dtype == torch.float32
    assert sample["audio"].shape == (2, round(sample["video"].shape[1] / fps * RATE))


@pytest.mark.parametrize("timing", TIMINGS)
@pytest.mark.parametrize("container", CONTAINERS)
def test_a_beep_comes_with_its_flash(container, timing):
    options = TIMINGS[timing]
    if container == "webm" and "rate" in options:  # which Opus does not have
        options = options | {"codecs": ("libvpx", "vorbis")}
    data = flash_and_beep(container, **options)
    assert_aligned(heard(data), 2)
    assert_aligned(heard(data, window=(2.0, 3.0)), 1)
    for seed in range(3):
        assert_aligned(heard(data, 80, start="random", seed=seed), 2)


@pytest.mark.parametrize("cut", [0.4, 0.41, 0.43])
@pytest.mark.parametrize("codecs", [("libx264", "aac"), ("mjpeg", "pcm_s16le")])
def test_an_edit_that_begins_between_two_frames(cut, codecs):
    """FFmpeg alone puts these up to a frame apart."""
    data = flash_and_beep("mov", shift=-cut, codecs=codecs, options=(("strict", "-2"),))
    assert all(start > 0 for ((_, start),) in edit_lists(data))
    assert_aligned(heard(data), 2)
    assert_aligned(heard(data, window=(2.0, 3.0)), 1)


@pytest.mark.parametrize(
    ("container", "codecs", "muxer"),
    [
        ("mp4", ("libx264", "libopus"), ()),
        ("mp4", ("libx264", "libmp3lame"), ()),
        ("mp4", ("libx264", "ac3"), ()),
        ("mp4", ("libx264", "aac"), (("use_editlist", "0"),)),
        ("mp4", ("libx264", "aac"), (("movflags", "frag_keyframe+empty_moov"),)),
        ("mov", ("libx264", "pcm_s24le"), ()),
        ("matroska", ("libx264", "flac"), ()),
        ("mpegts", ("libx264", "aac"), ()),
        ("vob", ("mpeg2video", "mp2"), ()),
        ("avi", ("mpeg4", "pcm_s16le"), ()),
        ("flv", ("libx264", "aac"), ()),
    ],
)
def test_other_codecs_and_containers(container, codecs, muxer):
    data = flash_and_beep(container, codecs=codecs, muxer=muxer)
    for window, count in ((None, 2), ((2.0, 3.0), 1)):
        assert_aligned(heard(data, window=window), count)


def test_the_public_files_have_the_same_frames_with_their_sound(shared):
    with_audio = 0
    for path in (shared / "public/video").iterdir():
        data, options = path.read_bytes(), {"size": 16, "colors": "stored"}
        silent = decoded(data, **options)
        if silent:
            sample = heard(data, **options)
            assert torch.equal(sample["video"], silent["video"]), path
            with_audio += sample["has_audio"]
    assert with_audio >= 4


@pytest.mark.parametrize("container", CONTAINERS)
def test_frames_and_sound_come_from_one_open_file(container, monkeypatch):
    data, opened, open_file = flash_and_beep(container), [], av.open

    def counted(file, **options):
        opened.append(file)
        return open_file(file, **options)

    monkeypatch.setattr(av, "open", counted)
    assert_aligned(heard(data, window=(2.0, 3.0)), 1)
    assert len(opened) == 1


def test_frames_at_another_rate_keep_their_sound():
    sample = heard(flash_and_beep(fps=50), 33, 10, window=(0.2, 4))
    assert_aligned(sample, 2, fps=10)


@pytest.mark.parametrize("container", CONTAINERS)
def test_without_a_table_the_length_goes_by_the_clips_own_rate(container):
    assert heard(flash_and_beep(container, fps=30))["audio"].shape == (2, 4 * RATE)


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_gap_is_silent_and_so_is_what_follows_a_window(container):
    hum = np.sin(np.arange(3 * 48000, dtype=np.float32) / 20) / 2
    data = with_sound(flashing([], 3, 25, (32, 32)), hum, container, gaps=[(1, 2)])
    loudness = heard(data)["audio"][0].view(30, -1).abs().amax(1)
    assert loudness[:10].min() > 0.4 and loudness[21:].min() > 0.4 and not loudness[11:19].any()
    audio = heard(data, 3, 5, window=(0.2, 0.7))["audio"]
    assert audio[:, 7900:8000].any() and audio.shape[1] == 9600 and not audio[:, 8000:].any()


@pytest.mark.parametrize("rate", [8000, 22050, 44100, 96000])
@pytest.mark.parametrize("layout", ["mono", "stereo", "quad", "5.1", "7.1"])
@pytest.mark.parametrize(("container", "codec"), [("mov", "pcm_s16le"), ("matroska", "pcm_f32le")])
def test_any_rate_and_layout_comes_out_alike(rate, layout, container, codec):
    data = flash_and_beep(container, (0.2,), 1, rate=rate, layout=layout, codecs=("mpeg4", codec))
    expected = torch.from_numpy(beeps([0.2], 1, RATE))
    assert (heard(data)["audio"] - expected).square().mean(1).sqrt().max() < 0.005 * LEVEL


def test_left_and_right_stay_apart_and_a_flip_swaps_them():
    wave = np.stack([beeps([0.2], 1, 48000), beeps([0.6], 1, 48000)])
    data = with_sound(flashing([], 1, 25, (32, 32)), wave)
    for flip, expected in ((0, [0.2, 0.6]), (1, [0.6, 0.2])):
        audio = heard(data, flip=flip)["audio"]
        found = [moment for channel in audio for moment in beeps_in(channel[None], RATE)]
        assert found == pytest.approx(expected, abs=0.003)


def test_silent_clips_and_images_share_batches_with_the_others():
    files = [flash_and_beep(moments=(0.0,)), clip_bytes(30), flash_and_beep("webm", ())]
    files.append(clip_bytes(30, (32, 64), 25, "gif", "gif", pixels="rgb8"))
    samples = [{"__key__": str(n), "mp4": data} for n, data in enumerate(files)]
    samples += [{"__key__": "image", "jpg": image_bytes(32, 64)}]
    table = wp.Buckets([(16, 32)]).with_frames([1, 9], fps=16)
    stages = wp.bucket(table, 4), wp.decode_videos("first", audio=RATE), wp.collate()
    clips, image = wp.Loader(wds.DataPipeline(samples.__iter__, *stages), num_workers=1)
    assert clips["audio"].shape == (4, 2, 9000) and clips["has_audio"] == [True] + [False] * 3
    assert clips["audio"][0].any() and not clips["audio"][1:].any()
    assert torch.equal(image["audio"], torch.zeros(1, 2, 1000)) and image["has_audio"] == [False]


def with_damaged_sound(data, moment):
    with av.open(io.BytesIO(data)) as file:
        packets = (packet for packet in file.demux(audio=0) if packet.size)
        own = bytes(next(packet for packet in packets if packet.pts * packet.time_base > moment))
    return data.replace(own, b"\xff" * len(own), 1)


@pytest.mark.parametrize("container", CONTAINERS)
def test_damaged_sound_is_a_broken_sample(container, caplog):
    data = with_damaged_sound(flash_and_beep(container), 1.0)
    samples = [{"__key__": "a", "mp4": data}, {"__key__": "b", "mp4": flash_and_beep(container)}]
    loader = wp.Loader(wds.DataPipeline(samples.__iter__, wp.decode_videos(audio=RATE)))
    assert [sample["__key__"] for sample in loader] == ["b"]
    assert assert_balanced(loader)["dropped"] == {"broken": 1} and "sound is damaged" in caplog.text
    assert decoded(data) is not None
    assert_aligned(heard(data, window=(2.0, 3.0)), 1)


def test_sound_that_is_not_a_number_is_broken(caplog):
    wave = np.full(48000, np.nan, np.float32)
    codecs = "mpeg4", "pcm_f32le"
    assert heard(with_sound(flashing([], 1, 25, (32, 32)), wave, "matroska", codecs=codecs)) is None
    assert "sound is damaged" in caplog.text


def test_sound_does_not_go_missing_for_lack_of_a_decoder(caplog):
    assert heard(flash_and_beep("matroska").replace(b"A_AAC", b"A_XYZ")) is None
    assert "no decoder for the clip's sound" in caplog.text


def test_sound_that_cannot_be_aligned_is_broken(caplog):
    twice = 2 * flash_and_beep("vob", codecs=("mpeg2video", "mp2"))
    assert decoded(twice) is not None and heard(twice) is None
    assert "starts again" in caplog.text
    spliced = bytearray(flash_and_beep(shift=0.5))  # turn its pause into an edit
    struct.pack_into(">i", spliced, spliced.find(b"elst") + 16, 1024)
    assert decoded(bytes(spliced)) is not None and heard(bytes(spliced)) is None
    assert "spliced by an edit list" in caplog.text


@pytest.mark.parametrize("field", ["audio", "has_audio"])
def test_a_field_of_the_users_is_not_overwritten(field):
    sample = {"__key__": "a", "mp4": clip_bytes(3), field: "mine", "ids": torch.zeros(3)}
    with pytest.raises(wp.PipelineError, match=f"overwrite the {field}"):
        list(wp.decode_videos(audio=RATE)(iter([sample])))


@pytest.mark.parametrize("audio", [True, 0, 16.0, 44, "16k"])
def test_audio_is_a_sample_rate(audio):
    with pytest.raises(ValueError, match="a sample rate"):
        wp.decode_videos(audio=audio)


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_mutated_clip_has_sound_or_is_broken(container):
    rng, original = random.Random(container), flash_and_beep(container, (0.4,), 1)
    outcomes = set()
    for _ in range(3000 if LONG else 80):
        window = rng.choice([None, (0.3, 0.9)])
        sample = heard(bytes(mutated(original, rng)), 5, window=window)
        assert sample is None or sample["audio"].shape == (2, 3200)
        outcomes.add(sample is None)
    assert outcomes == {True, False}
