"""How often the real verdict rolls back an equal release, and how often it misses a worse one."""

import argparse
import random
import statistics
import sys
from dataclasses import dataclass

from benchmarks.harness import report
from stoker.policy.verdicts import STEPS, judge
from stoker.spec.table import Outcomes

# The verdict is asked for after this many requests on the candidate, again and again.
LOOK_EVERY = 20
# As many as a gateway reports.
LATENCIES_KEPT = 600


@dataclass(frozen=True)
class Release:
    errors: float = 0.01
    slowdown: float = 1.0

    def serve(self, outcomes, rng):
        outcomes.requests += 1
        if rng.random() < self.errors:
            outcomes.errors += 1
            return
        # The 99th percentile is about 15 times the median, and the tail has no finite variance.
        stall = 5 * rng.paretovariate(1.5) if rng.random() < 0.02 else 1
        outcomes.latencies.append(0.03 * self.slowdown * rng.lognormvariate(0, 1) * stall)
        del outcomes.latencies[:-LATENCIES_KEPT]


def roll_out(candidate, rng, share=None):
    """Whether it was rolled back, and the requests that the candidate and the old release had."""
    current, old, new = Release(), Outcomes(), Outcomes()
    for step in STEPS:
        while new.requests < step.requests:
            if rng.random() >= (share or step.share):
                current.serve(old, rng)
                continue
            candidate.serve(new, rng)
            if new.requests % LOOK_EVERY == 0 and judge(old, new).worse:
                return True, new.requests, old.requests
    return False, new.requests, old.requests


EQUAL, FAILING, SLOW = "equal", "errors 1% to 6%", "latency doubles"
CASES = {
    EQUAL: (Release(), None),
    FAILING: (Release(errors=0.06), None),
    SLOW: (Release(slowdown=2), None),
    "errors 1% to 6%, even split throughout": (Release(errors=0.06), 0.5),
    "errors 1% to 3%": (Release(errors=0.03), None),
    "latency 1.5 times": (Release(slowdown=1.5), None),
    "latency 1.1 times": (Release(slowdown=1.1), None),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--rollouts", type=int, default=1000)
    options = parser.parse_args()
    rng, rows = random.Random(options.seed), {}
    for name, (candidate, share) in CASES.items():
        runs = [roll_out(candidate, rng, share) for _ in range(options.rollouts)]
        undone, new, old = zip(*runs, strict=True)
        rows[name] = {
            "rolled back %": 100 * sum(undone) / len(runs),
            "median requests, candidate": statistics.median_low(new),
            "median requests, old release": statistics.median_low(old),
        }
    report.table(rows)
    bounds = {EQUAL: {"at_most": 0.9}, FAILING: {"at_least": 99.1}, SLOW: {"at_least": 99.1}}
    targets = [
        report.target(f"% rolled back ({name})", rows[name]["rolled back %"], **bound)
        for name, bound in bounds.items()
    ]
    if len(sys.argv) == 1:
        report.save("rollout_sim", {"cases": rows, "targets": targets})


if __name__ == "__main__":
    main()
