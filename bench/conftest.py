"""Times each contender on each case, one after the other, and ends with the table of ratios."""

import time

import pytest
import torch

from points import RESULTS
from ratios import Timing, measure_peak, write_results

TIMINGS = []
_SECONDS = 1.0  # spent on each contender, unless one call takes longer


@pytest.fixture
def race(benchmark):
    """``race(operation, case, contender, call)`` times ``call`` and returns its record. Ours is named "ours"."""

    def run(operation, case, contender, call, **work):
        def finished():
            result = call()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            return result

        # The last contender's threads spin for a while, and would take cores from this one.
        time.sleep(0.3)
        start = time.perf_counter()
        finished()
        rounds = max(1, min(2000, int(_SECONDS / (time.perf_counter() - start))))
        benchmark.group = f"{operation}: {case}"
        result = benchmark.pedantic(finished, rounds=rounds)
        TIMINGS.append(Timing(operation, str(case), contender, benchmark.stats.stats.median, result, **work))
        return TIMINGS[-1]

    yield run
    if TIMINGS:
        TIMINGS[-1].result = None  # some are hundreds of megabytes


def pytest_terminal_summary(terminalreporter):
    if TIMINGS:
        terminalreporter.write_line(write_results(TIMINGS, measure_peak(), RESULTS))
        terminalreporter.write_line(f"Saved in {RESULTS} as ratios.md and ratios.png.")
