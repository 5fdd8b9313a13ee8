#!/usr/bin/env python3
"""Run the tests in fixtures/tests, on every core. Any arguments are words, of which a test's name must hold one.

With THOROUGH=1 in the environment, each case runs in every encoding and each property on all of its seeds.
"""

import os
import sys
import unittest
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial

MARKS = {"passed": ".", "failed": "F", "skipped": "s"}


def flattened(suite):
    for member in suite:
        yield from flattened(member) if isinstance(member, unittest.TestSuite) else [member]


@cache
def chosen_tests(words):
    """Every process finds the same tests in the same order, so a position is enough to name one."""
    sys.dont_write_bytecode = True
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path.insert(0, here)
    loader = unittest.TestLoader()
    loader.testNamePatterns = [f"*{word.replace('-', '_')}*" for word in words] or None
    return list(flattened(loader.discover(os.path.join(here, "fixtures", "tests"))))


def run_test(words, position):
    """A test's outcome and its tracebacks. A test whose subtests fail several times is one failure."""
    result = unittest.TestResult()
    unittest.TestSuite([chosen_tests(words)[position]]).run(result)
    report = "".join(f"\n{'=' * 70}\nFAIL: {test}\n{trace}" for test, trace in result.failures + result.errors)
    return "failed" if report else "skipped" if result.skipped else "passed", report


def main(words):
    outcomes, reports = [], []
    positions = range(len(chosen_tests(words)))
    with ProcessPoolExecutor() as workers:
        for outcome, report in workers.map(partial(run_test, words), positions):
            print(MARKS[outcome], end="", flush=True)
            outcomes.append(outcome)
            reports.append(report)
    sys.stdout.reconfigure(errors="backslashreplace")
    print("".join(reports))
    print(f"{outcomes.count('passed')} passed, {outcomes.count('failed')} failed")
    return 1 if "failed" in outcomes or not outcomes else 0


if __name__ == "__main__":
    sys.exit(main(tuple(sys.argv[1:])))
