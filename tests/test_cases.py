"""Programs with known answers are diagnosed rightly from TensorFlow's own dump."""

import json
from pathlib import Path

import pytest

import tfdbg_triage
from tests.answers import misses
from tests.recording import record

TESTS = Path(__file__).parent
PROGRAMS = sorted(
    script for kind in ("cases", "reports", "field") for script in TESTS.glob(f"{kind}/*/train.py")
)


@pytest.mark.parametrize("script", PROGRAMS, ids=lambda script: script.parent.name)
def test_diagnosis_matches_the_known_answer(script):
    expected = json.loads(script.with_name("expected.json").read_text())

    found = tfdbg_triage.first_nan(record(script))

    assert [str(miss) for miss in misses(expected, found.to_dict())] == [], expected["summary"]
    assert [word for word in expected.get("says", ()) if word not in str(found).lower()] == []
