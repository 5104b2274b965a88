"""odefit beside its peers, in one run: python -m benchmarks.peers [workload ...]

Warm times are medians of calls that take turns in this process. The first call, and the peak memory of a later one,
are measured in a new process after its imports. The error is that of the gradient (of the parameters, for a whole fit)
against a tight reference, relative to the reference's norm. A peer that is not installed is left out.
"""

import argparse
import json
import subprocess
import sys
from typing import Any

import numpy as np

from .measuring import medians, peak_megabytes, pretty, seconds
from .workloads import Workload, kinetics, networks, pelts, predation

WORKLOADS = {**predation.WORKLOADS, **pelts.WORKLOADS, **kinetics.WORKLOADS, **networks.WORKLOADS}


def in_a_new_process(workload: str, contender: str) -> tuple[float, float]:
    command = [sys.executable, "-m", "benchmarks.peers", workload, "--alone", contender]
    first, memory = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    return first, memory


def error(found: Any, reference: Any) -> float:
    return float(np.linalg.norm(np.asarray(found) - np.asarray(reference)) / np.linalg.norm(reference))


def report(name: str, workload: Workload, cold: bool, skipped: list[str]) -> None:
    calls, errors, reference = {}, {}, workload.reference()
    print(f"\n{workload.title}")
    for contender, setup in workload.contenders.items():
        try:
            if contender.split(":")[0] not in skipped:
                calls[contender] = setup()
                errors[contender] = error(calls[contender](), reference)
        except ImportError as missing:
            print(f"  {contender} is left out: {missing}")
    times = medians(calls)
    best: dict[str, str] = {}
    for contender in sorted(times, key=times.__getitem__):
        best.setdefault(contender.split(":")[0], contender)
    print(
        f"  {'':20}{'warm':>10}{'ratio':>8}{'target':>8}{'error':>10}"
        + f"{'first':>10}{'ratio':>8}{'peak MB':>9}" * cold
    )
    firsts = {}
    for contender in (c for c in calls if c in best.values()):
        target = workload.targets.get(contender.split(":")[0], "")
        row = f"  {contender:20}{pretty(times[contender]):>10}{times[contender] / times['odefit']:8.3g}{target:>8}"
        row += f"{errors[contender]:10.0e}"
        if cold and times[contender] < 5:
            firsts[contender], memory = in_a_new_process(name, contender)
            row += f"{pretty(firsts[contender]):>10}{firsts[contender] / firsts['odefit']:8.3g}{memory:9.1f}"
        print(row, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--warm", action="store_true", help="skip the first calls and the memory")
    parser.add_argument("--without", nargs="*", default=[], help="peers to leave out")
    parser.add_argument("--alone", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads {sorted(unknown)}; choose from {list(WORKLOADS)}")
    for name in arguments.workloads or WORKLOADS:
        if arguments.alone:
            call = WORKLOADS[name].contenders[arguments.alone]()
            print(json.dumps([seconds(call), peak_megabytes(call)]))
        else:
            report(name, WORKLOADS[name], not arguments.warm, arguments.without)


if __name__ == "__main__":
    main()
