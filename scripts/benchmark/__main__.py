"""Time ckpt beside its peers and beside `cp`, on checkpoints that are made for the purpose."""

import argparse
import os
from pathlib import Path

from . import kernels, package, report, tables, tools
from .inputs.model import Size
from .job import Bench
from .measure import FULL, SHORT

PAGE = tools.CHECKOUT / "docs/performance.md"
# The last of these empties the page cache.
TABLES = [
    "everyday",
    "awkward",
    "shipping",
    "merging",
    "frameworks",
    "many",
    "python",
    "kernels",
    "encoders",
    "tenfold",
]


def arguments() -> argparse.Namespace:
    listing = "\n".join(f"{table}: {' '.join(tables.JOBS.get(table, ['-']))}" for table in TABLES)
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description=__doc__,
        epilog=f"The tables, and their jobs:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("scratch", type=Path, metavar="SCRATCH", help="a folder on a disk with 15 GB to spare")
    parser.add_argument("names", nargs="*", metavar="JOB", default=TABLES, help="tables or jobs (default: all)")
    parser.add_argument("--binary", type=Path, help="time this ckpt, and do not build one")
    parser.add_argument("--wheel", type=Path, help="time this Python package, and do not build one")
    parser.add_argument("--scale", type=float, default=1.0, help="the size of the inputs; 0.01 is a quick trial")
    parser.add_argument("--short", action="store_true", help=f"{SHORT.usual} warm runs, and not {FULL.usual}")
    parser.add_argument("--keep", action="store_true", help="leave the inputs in SCRATCH, for the next run to use")
    parser.add_argument("--write", action="store_true", help="put each whole table in docs/performance.md")
    args = parser.parse_intermixed_args()
    if unknown := set(args.names).difference(TABLES, *tables.JOBS.values()):
        parser.error(f"there is no table or job named {min(unknown)}")
    if args.write and (args.scale != 1 or not set(args.names) <= set(TABLES)):
        parser.error("--write takes whole tables, at full scale")
    return args


def main() -> None:
    args = arguments()
    ckpt = args.binary.resolve() if args.binary else tools.build("--package", "ckpt-cli", "--bin", "ckpt")
    os.environ["DS_ACCELERATOR"] = "cpu"
    publish("machine", report.machine(), args.write)
    for table in TABLES:
        jobs = [make for name, make in tables.JOBS.get(table, {}).items() if {table, name} & set(args.names)]
        if table == "kernels" and table in args.names:
            publish(table, kernels.table(), args.write)
        elif table == "encoders" and table in args.names:
            publish(table, kernels.encoders_table(), args.write)
        elif jobs:
            scratch = args.scratch.resolve() / f"ckpt-bench-{table}-{args.scale:g}"
            bench = Bench(ckpt, scratch, Size(args.scale), SHORT if args.short else FULL)
            try:
                if table == "python":
                    tools.install_package(args.wheel or tools.CHECKOUT, package.site(scratch))
                publish(table, (tables.tenfold if table == "tenfold" else tables.timings)(bench, jobs), args.write)
            finally:
                if not args.keep:
                    bench.clear()


def publish(name: str, text: str, is_for_the_docs: bool) -> None:
    print(text, flush=True)
    if is_for_the_docs:
        report.fill(PAGE, name, text)


if __name__ == "__main__":
    main()
