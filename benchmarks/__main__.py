"""python -m benchmarks [NAME ...] prints a Markdown table."""

import sys

import torch

from benchmarks import local, peers, quality, remote, resume

GROUPS = {
    group.__name__: group
    for group in (
        *(local.read, local.bucket, local.job, local.mix, local.late, remote.s3, remote.fetch),
        *(resume.tracking, resume.timing, resume.resume),
        *(quality.psnr, quality.borrowing, peers.peers),
    )
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(GROUPS):
        sys.exit(f"There is no benchmark {min(unknown)!r}. Choose among: {' '.join(GROUPS)}")
    torch.set_num_threads(1)  # as in a DataLoader worker
    print("| Work | Result | Measured |\n|---|---|---|")
    for name in sys.argv[1:] or GROUPS:
        for row in GROUPS[name]():
            print(f"| {' | '.join(row)} |", flush=True)
