#!/usr/bin/env python3
"""Run the tests in fixtures/tests. Any arguments are words, of which a test's name must hold one."""

import os
import sys
import unittest


def main(words):
    sys.dont_write_bytecode = True
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path.insert(0, here)
    loader = unittest.TestLoader()
    loader.testNamePatterns = [f"*{word.replace('-', '_')}*" for word in words] or None
    result = unittest.TextTestRunner(sys.stdout).run(loader.discover(os.path.join(here, "fixtures", "tests")))
    # A test whose subtests fail several times is one failure.
    failed = {getattr(test, "test_case", test).id() for test, _ in result.failures + result.errors}
    print(f"{max(0, result.testsRun - len(failed) - len(result.skipped))} passed, {len(failed)} failed")
    return 1 if failed or not result.testsRun else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
