"""Compiles random programs around our ops, and compares them with eager in float64 and with stock Inductor."""

import argparse
import collections
import os
import queue
import random
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

import torch

from tests.fuzz.check import TARGETS, Outcome, check
from tests.fuzz.draw import draw
from tests.fuzz.families import STEPS
from tests.fuzz.worker import Lost, Worker

PASSED, OURS, SLOW = "passed", "failed with our backend alone", "compiled slowly"
BOTH_WRONG, BOTH_FAIL = "gave a wrong value, and stock fails too", "did not run, and stock fails too"
EAGER_FAILS = "could not be drawn, as eager crashed or hung"


class Finding(NamedTuple):
    verdict: str
    source: str
    ours: Outcome | None  # It is None if the program could not be drawn.
    stock: Outcome | None  # It is None if the program passed, since stock then does not compile it.


def _arguments(argv):
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--target", nargs="+", choices=TARGETS, help="by default, all that this machine can run")
    parser.add_argument("--count", type=int, default=100, help="programs for each target")
    parser.add_argument(
        "--start", type=int, default=random.randrange(10**9), help="the first seed; by default, a new one"
    )
    parser.add_argument("--seed", type=int, nargs="+", help="replay these seeds, and print their programs")
    parser.add_argument("--file", type=Path, help="check a printed program, which may have been edited")
    parser.add_argument("--family", nargs="+", choices=STEPS, default=list(STEPS), help="draw only these families' ops")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes")
    parser.add_argument("--slow", type=float, default=60, metavar="SECONDS", help="the limit on one compile")
    return parser.parse_args(argv)


def _outcome(worker, source, target, backend, slow):
    try:
        outcome = worker.call(check, source, target, backend, slow, timeout=4 * slow + target.run_seconds)
    except Lost as loss:
        return Outcome(str(loss))
    if outcome.fault and target.device != "cpu":
        worker.stop()  # A device assert ends the CUDA context.
    return outcome


def examine(worker, source, target, slow):
    ours = _outcome(worker, source, target, "inductor_ext", slow)
    if not ours.fault and ours.compile_seconds <= slow:
        return Finding(PASSED, source, ours, None)
    stock = _outcome(worker, source, target, "inductor", slow)
    if not ours.fault:
        return Finding(SLOW, source, ours, stock)
    if ours.is_wrong_value:
        verdict = BOTH_WRONG if stock.fault else OURS
    else:  # A wrong value from stock is no excuse for a program that does not run.
        verdict = BOTH_FAIL if stock.fault and not stock.is_wrong_value else OURS
    return Finding(verdict, source, ours, stock)


def examine_seed(worker, seed, families, target, slow):
    """Draws the program in the worker too, because drawing runs it in eager, whose libraries can crash."""
    try:
        source = worker.call(draw, seed, target.most_elements, families, timeout=240)
    except Lost as loss:
        return Finding(EAGER_FAILS, f"# {loss}", None, None)
    return examine(worker, source, target, slow)


def _findings(args, name, seeds):
    """Yields each seed with its finding, as soon as that is known."""
    target, idle = TARGETS[name], queue.SimpleQueue()
    workers = [Worker(interprets=name == "interpreter") for _ in range(args.jobs)]
    for worker in workers:
        idle.put(worker)

    def job(seed):
        worker = idle.get()
        try:
            if args.file:
                return seed, examine(worker, args.file.read_text(encoding="utf-8-sig"), target, args.slow)
            return seed, examine_seed(worker, seed, args.family, target, args.slow)
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(args.jobs)
    try:
        yield from (each.result() for each in as_completed([threads.submit(job, seed) for seed in seeds]))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.stop()


def _report(title, finding, in_full):
    lines = [f"# {title} {finding.verdict}", finding.source]
    for backend, outcome in (("ours", finding.ours), ("stock", finding.stock)):
        if outcome:
            fault = (outcome.fault or "right").splitlines()
            fault = fault if in_full or len(fault) < 30 else [fault[0], "...", *fault[-28:]]
            text = "\n".join([f"{backend}, compiled in {outcome.compile_seconds:.1f} s: {fault[0]}", *fault[1:]])
            lines.append(textwrap.indent(text, "# "))
    print("\n".join(lines), end="\n\n", flush=True)


def main(argv=None):
    args, failed = _arguments(argv), False
    replays = bool(args.file or args.seed)
    seeds = [args.file] if args.file else args.seed or range(args.start, args.start + args.count)
    for name in args.target or ["cpp", "sycl", "vulkan", "gpu" if torch.cuda.is_available() else "interpreter"]:
        print(f"# {name}: {len(seeds)} programs" + f", from seed {args.start}" * (not replays), flush=True)
        verdicts, longest = collections.defaultdict(list), 0
        for done, (seed, finding) in enumerate(_findings(args, name, seeds), 1):
            verdicts[finding.verdict].append(seed)
            longest = max(longest, finding.ours.compile_seconds if finding.ours else 0)
            if replays or finding.verdict != PASSED:
                _report(f"{name}: {seed}", finding, in_full=replays)
            if done % 25 == 0:
                print(f"# {name}: {done} done; the longest compile so far took {longest:.0f} s", flush=True)
        passed = len(verdicts.pop(PASSED, []))
        print(f"# {name}: {passed} {PASSED}; the longest compile took {longest:.0f} s")
        for verdict, found in verdicts.items():
            print(f"# {name}: {len(found)} {verdict}: {' '.join(map(str, sorted(found)))}", flush=True)
        # If nothing passes, the likely cause is a broken toolchain, which stops stock too.
        failed |= bool(verdicts.keys() - {BOTH_FAIL, EAGER_FAILS}) or not passed
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
