"""Reads the summary that ranks print at finalize when the `stats` setting is on."""

import re

from .process import Result

Counters = dict[str, int]


def _counters(text: str) -> Counters:
    return {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", text)}


def totals(result: Result) -> dict[int, Counters]:
    """Each rank's counters."""
    lines = re.findall(r"seqlane: rank (\d+) on \S+: total: (.*)", result.stderr)
    return {int(rank): _counters(text) for rank, text in lines}


def rails(result: Result, rank: int) -> dict[str, Counters]:
    """One rank's counters by interface. Of an interface's several addresses, the one that sent most."""
    lines = re.findall(rf"seqlane: rank {rank} on \S+: rail (\S+) \S+: (.*)", result.stderr)
    found = [(interface, _counters(text)) for interface, text in lines]
    return dict(sorted(found, key=lambda rail: rail[1]["bytes_sent"]))


def warnings(result: Result) -> list[str]:
    """What seqlane printed besides the summary."""
    lines = (line for line in result.stderr.splitlines() if "seqlane:" in line)
    return [line for line in lines if "segments_sent=" not in line and ": worst peer: " not in line]


def total(result: Result, counter: str) -> int:
    """One counter, summed over the ranks."""
    ranks = totals(result)
    if not ranks:
        raise LookupError(f"no rank printed a summary: {result}")
    return sum(counters[counter] for counters in ranks.values())


def repairs(result: Result, links: str) -> int:
    """Evidence that seqlane met a loss. With TCP alone the kernel repairs it, so it is what that link carried."""
    return total(result, "tcp_bytes_sent" if links == "tcp" else "segments_resent")
