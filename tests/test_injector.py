"""A few random programs; `python -m tests.injector` scores many more."""

import pytest

import tfdbg_triage
from tests.answers import misses
from tests.injector.program import write_program
from tests.recording import record


# The later seeds: a dict's value that only a `where` shows; a loop whose first step is unrolled;
# two inputs that hold NaN, of which one is seen only in a nested function, or fits by its count.
@pytest.mark.parametrize("seed", [*range(8), 5097, 6006, 6057, 6077])
def test_diagnosis_of_a_random_program_matches_what_was_planted(seed):
    script, expected = write_program(seed)

    diagnosis = tfdbg_triage.first_nan(record(script)).to_dict()

    assert [str(miss) for miss in misses(expected, diagnosis)] == [], expected["summary"]
