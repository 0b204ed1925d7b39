"""python -m benchmarks [NAME ...] prints a Markdown table."""

import sys

import torch

from benchmarks import (
    colours,
    jobs,
    local,
    order,
    peers,
    quality,
    remote,
    resume,
    schedules,
    tables,
    threads,
    video,
    video_jobs,
    write,
)
from benchmarks.scale import descriptors, elastic, readers, scanning, sources, surveys
from benchmarks.timing import print_table
from benchmarks.workers import comparison, shares

SCALE = (
    *(sources.sources, readers.start, readers.byte_ranges, surveys.survey, elastic.elastic),
    *(sources.restart, elastic.gzip, descriptors.descriptors, scanning.memory, scanning.shuffling),
)
GROUPS = {
    group.__name__: group
    for group in (
        *(local.read, local.bucket, local.mix, local.late, remote.s3, remote.fetch),
        *(comparison.job, shares.profile, threads.threads, threads.gil, colours.colours),
        *(resume.tracking, resume.timing, resume.resume, resume.skip),
        *(quality.psnr, quality.borrowing, schedules.schedules, video.video, video.probing),
        *(video_jobs.windows, video_jobs.sound),
        *(order.sorted_shapes, order.slices, order.many_shapes),
        *(jobs.crops, jobs.packing, tables.join, tables.listing, tables.count),
        *(write.write, peers.peers, *SCALE),
    )
}

if __name__ == "__main__":
    scale = [group.__name__ for group in SCALE]
    names = [name for given in sys.argv[1:] for name in (scale if given == "scale" else [given])]
    if unknown := set(names) - set(GROUPS):
        sys.exit(f"There is no benchmark {min(unknown)!r}. Choose among: scale {' '.join(GROUPS)}")
    torch.set_num_threads(1)  # as in a DataLoader worker
    print_table(row for name in names or GROUPS for row in GROUPS[name]())
