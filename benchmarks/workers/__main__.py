"""python -m benchmarks.workers runs chosen rows and sides of the groups `job` and `profile`."""

import argparse

from benchmarks.timing import print_table
from benchmarks.workers.comparison import job
from benchmarks.workers.shares import profile
from benchmarks.workers.sides import SIDES
from benchmarks.workers.works import ROUNDS, WORKS

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.workers")
    parser.add_argument("--rows", nargs="+", choices=WORKS, default=WORKS)
    parser.add_argument(
        "--sides",
        nargs="+",
        choices=SIDES,
        default=SIDES,
        help="the first is compared with the rest",
    )
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--no-psnr", action="store_true", help="skip measuring the PSNR")
    parser.add_argument("--profile", action="store_true", help="show where our own time goes")
    given = parser.parse_args()
    if given.profile:
        print_table(profile(given.rows, given.rounds))
    else:
        print_table(job(given.rows, given.sides, given.rounds, with_psnr=not given.no_psnr))
