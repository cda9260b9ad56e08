"""Counts of the operations that one call of a compiled GPU program launches, read from its optimized HLO text."""

import re
from collections import Counter
from functools import cache

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) .*\{\n((?: .*\n)*)\}", re.MULTILINE)
_OPCODE = re.compile(r" = .*? ([a-z][a-z-]*)\(")
_TRIP_COUNT = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_CALLEE = re.compile(r"(?:body|to_apply|calls)=%([\w.-]+)")
_BRANCHES = re.compile(r"(?:branch_computations|true_computation)=(.*?(?:\}|false_computation=\S+))")

_ALL_REDUCES = {"all-reduce", "all-reduce-start"}
_KERNELS = {"fusion", "custom-call", "copy", "sort", "all-gather", "all-gather-start", *_ALL_REDUCES}
_CALLS = {"while", "call", "async-start", "fusion-start"}


def count_operations(hlo_text: str) -> dict[str, int]:
    """Return the `kernel_count`, `dynamic_loop_count` and `all_reduce_count` of `hlo_text`.

    A loop body counts once per iteration, or once if the trip count depends on the data. A conditional counts as its
    largest branch.
    """
    matches = _COMPUTATION.findall(hlo_text)
    instructions = {name: body.splitlines() for _, name, body in matches}

    @cache
    def count_computation(name: str) -> Counter[str]:
        counts: Counter[str] = Counter()
        for line in instructions[name]:
            opcode = _OPCODE.search(line)[1]
            counts.update(kernel_count=opcode in _KERNELS, all_reduce_count=opcode in _ALL_REDUCES)
            if opcode in _CALLS:
                trip_count = _TRIP_COUNT.search(line)
                counts["dynamic_loop_count"] += opcode == "while" and not trip_count
                for key, count in count_computation(_CALLEE.search(line)[1]).items():
                    counts[key] += count * (int(trip_count[1]) if trip_count else 1)
            elif opcode == "conditional":
                branches = re.findall(r"%([\w.-]+)", _BRANCHES.search(line)[1])
                counts.update(max(map(count_computation, branches), key=Counter.total))
        return counts

    totals = count_computation(next(name for is_entry, name, _ in matches if is_entry))
    return {key: int(totals[key]) for key in ("kernel_count", "dynamic_loop_count", "all_reduce_count")}
