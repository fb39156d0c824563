"""Comparing facts with their record."""

import difflib
from pathlib import Path


def hold(path: Path, facts: set[str], renew: bool = False) -> bool:
    """Whether every line of the record is still a fact. Only then does `renew` write it anew."""
    recorded = set(path.read_text(encoding="utf-8").splitlines())
    if not recorded and not renew:
        print(f"{path.name}: the record is empty")
        return False
    lost = sorted(recorded - facts)
    added = facts - recorded
    print(f"{path.name}: {len(recorded)} recorded, {len(lost)} gone or changed, {len(added)} new")
    for fact in lost:
        print(f"  released: {fact}")
        for similar in difflib.get_close_matches(fact, added, n=1, cutoff=0.8):
            print(f"       now: {similar}")
    if renew and not lost:
        path.write_text("".join(f"{fact}\n" for fact in sorted(facts)), encoding="utf-8")
    return not lost
