"""Made by `forkpoint make-test`. It runs the app from a stored state, with no model going live."""

import sys
from importlib import import_module
from pathlib import Path

from forkpoint.timeline import replay_fixture

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE / '.')]


def test_invoice():
    result = replay_fixture(
        HERE / 'test_invoice.forkpoint',
        'c0000018',
        import_module('forkpoint.demo.agent').fixed,
    )
    assert result.error is None, result.error.traceback
