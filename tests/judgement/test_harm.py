"""Each branch of the one definition of harm."""

import dataclasses
import pickle
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.conftest import ROOT
from tests.judgement.by_hand import INF, NAN, Program
from tfdbg_triage.analysis.loss_scaling import SkipCounter
from tfdbg_triage.model.diagnosis import Gap, When
from tfdbg_triage.model.step import Lacks, Role


@pytest.fixture
def p():
    return Program()


def bad_root(p, name=None):
    return p.op("Sqrt", p.batch([-1, 4]), gives=[NAN, 2], name=name)


def harmed(p):
    """What was harmed, and by which op."""
    found = p.diagnose()
    assert found.verdict == "harmful"
    return [damage.kind for damage in found.damage], found.origin.op_type


def test_finite_steps_are_clean(p):
    p.loss(p.batch([1, 2]))

    assert p.diagnose().verdict == "clean"


def test_missing_evidence_is_not_health(p):
    p.loss(p.batch([1, 2]))
    p.gaps = (Gap("unfinished", reason="not-read"),)

    assert p.diagnose().verdict == "inconclusive"


def test_a_value_whose_step_is_cut_short_is_not_called_harmless(p):
    bad_root(p)
    p.now.lacks = Lacks(end=True)

    assert p.diagnose().verdict == "inconclusive"


# Losses, variables and outputs


def test_a_loss_is_harmed(p):
    p.loss(bad_root(p))

    assert harmed(p) == (["loss"], "Sqrt")


def test_a_variable_is_harmed_though_the_loss_is_finite(p):
    p.loss(p.batch([1, 2]))
    p.write("moving_variance", bad_root(p))

    assert harmed(p) == (["variable"], "Sqrt")


def test_a_fused_update_is_seen_to_harm_when_its_variable_is_next_read(p):
    p.loss(p.read("kernel", [1, 1]))
    p.write("kernel", p.constant([3e38, 1]), by="ResourceApplyGradientDescent", pass_="update")
    p.begin()
    p.read("kernel", [-INF, 1])

    assert harmed(p) == (["variable"], "ResourceApplyGradientDescent")


def test_an_output_is_harmed(p):
    p.output(bad_root(p))

    assert harmed(p) == (["output"], "Sqrt")


def test_loading_bad_weights_is_no_harm_until_they_are_used(p):
    p.write("table", p.op("RestoreV2", gives=[NAN, 1]), by="AssignVariableOp")
    assert p.diagnose().verdict == "harmless"

    p.loss(p.read("table", [NAN, 1]))
    assert harmed(p) == (["loss"], "ReadVariableOp")


def test_a_lookup_that_hands_on_bad_weights_harms_the_output(p):
    p.output(p.op("GatherV2", p.read("table", [NAN, 1]), p.batch(None), gives=[NAN, 1]))

    assert harmed(p) == (["output"], "ReadVariableOp")


def test_handing_back_the_batch_as_it_came_is_no_harm(p):
    p.output(p.op("Reshape", p.batch([NAN, 1]), gives=[NAN, 1]))

    assert p.diagnose().verdict == "harmless"


def test_an_unused_gradient_is_harm_only_if_no_gradient_is_applied(p):
    p.output(p.gradient("Reciprocal", x := p.batch([0, 1]), gives=[INF, 1]))
    assert harmed(p) == (["output"], "Reciprocal")

    p.write("kernel", p.gradient("MatMul", x, gives=[1, 1]))
    assert p.diagnose().verdict == "harmless"


@pytest.mark.parametrize(("pass_", "verdict"), [("backward", "harmful"), ("forward", "harmless")])
def test_an_uncounted_value_that_is_stored_harms_only_if_it_is_a_gradient(p, pass_, verdict):
    either = p.op("Placeholder", bad_root(p), p.batch([1, 1]), role=Role.GUESS, pass_=pass_)
    either.tainted, either.not_float = True, False
    p.write("kernel", either)

    assert p.diagnose().verdict == verdict


def test_what_a_known_fault_left_in_a_variable_is_not_a_new_fault(p):
    p.read("scale", 1)
    p.write("scale", p.loss(bad_root(p)))
    p.begin()
    p.output(p.op("Mul", p.read("scale", NAN), p.batch([1, 2]), gives=[NAN, NAN]))

    found = p.diagnose()

    assert (found.origin.op_type, found.when.step, found.further_faults) == ("Sqrt", 0, ())


# What absorbs a value


def test_a_value_that_a_where_drops_is_harmless_and_the_where_is_named(p):
    p.loss(p.op("SelectV2", p.batch(None), bad_root(p), p.constant(0), gives=[0, 2]))

    found = p.diagnose()

    assert found.verdict == "harmless"
    assert [(s.op.op_type, s.absorbed_by.op_type) for s in found.harmless] == [("Sqrt", "SelectV2")]


def test_a_mask_is_harmless_in_a_softmax_an_output_and_a_variable(p):
    scores = p.op("AddV2", p.batch([1, 2]), p.constant([-INF, 0]), gives=[-INF, 2])
    p.loss(p.op("Softmax", scores, gives=[0, 1]))
    p.output(scores)
    p.write("best", p.constant(INF), by="AssignVariableOp")

    assert p.diagnose().verdict == "harmless"


def test_a_mask_that_reaches_the_loss_is_blamed_on_the_arithmetic_that_used_it(p):
    p.now.losses.append(p.op("AddV2", p.batch(1), p.constant(INF), gives=INF))

    assert harmed(p) == (["loss"], "AddV2")


def test_a_mask_that_is_averaged_into_the_loss_is_blamed_on_the_average(p):
    p.loss(p.op("AddV2", p.batch([1, 2]), p.constant([-INF, 0]), gives=[-INF, 2]))

    assert harmed(p) == (["loss"], "Mean")


def test_a_mask_that_is_added_to_a_variable_harms_it(p):
    p.write("total", p.op("AddV2", p.batch([1, 2]), p.constant([-INF, 0]), gives=[-INF, 2]))

    assert harmed(p) == (["variable"], "AddV2")


def test_a_best_loss_that_starts_at_infinity_is_no_loss(p):
    p.now.losses.append(p.op("Mul", p.read("best", INF), p.constant(1), gives=INF))

    assert p.diagnose().verdict == "harmless"


# Metrics


def f1_of_nothing(p):
    return p.op("RealDiv", p.constant(0), p.op("Sum", p.batch([0, 0]), gives=0), gives=NAN)


def test_a_metric_alone_is_harmless_and_is_named_with_its_cause(p):
    p.loss(p.batch([1, 2]))
    p.metric("f1", f1_of_nothing(p))

    found = p.diagnose()

    (source,) = found.harmless
    assert (found.verdict, source.metric, source.cause.kind) == ("harmless", "f1", "zero-division")
    assert "metric" in found.summary


def test_a_spoiled_metric_that_the_step_hands_back_is_still_only_a_metric(p):
    p.metric("f1", f1_of_nothing(p))
    for _ in range(2):
        total = p.read("f1", NAN, purpose="metric")
        p.output(p.op("DivNoNan", total, p.constant(2), gives=NAN, purpose="metric"))
        p.begin()

    assert p.diagnose().verdict == "harmless"


def test_a_metric_does_not_hide_a_later_fault(p):
    p.metric("f1", f1_of_nothing(p))
    for _ in range(30):
        p.begin()
        p.read("f1", NAN, purpose="metric")
    p.loss(bad_root(p))

    found = p.diagnose()

    assert (found.verdict, found.origin.op_type, found.when.step) == ("harmful", "Sqrt", 30)
    assert [source.metric for source in found.harmless] == ["f1"]


def test_a_value_that_reaches_a_metric_and_the_loss_is_harm_to_the_loss_alone(p):
    p.metric("loss", p.loss(bad_root(p)))

    assert harmed(p) == (["loss"], "Sqrt")


@pytest.mark.parametrize(("seen_in_training", "verdict"), [(True, "harmless"), (False, "harmful")])
def test_training_tells_whether_a_number_from_validation_is_a_metric(p, seen_in_training, verdict):
    p.loss(p.batch([1, 2]))
    if seen_in_training:
        p.now.metrics[f1_of_nothing(p)] = None
    p.begin("validation")
    p.output(p.op("Mul", f1_of_nothing(p), p.constant(100), gives=NAN))

    assert p.diagnose().verdict == verdict


# Values that leave as an index, a class or a truth value


@pytest.mark.parametrize("op_type", ["ArgMax", "TopKV2", "Multinomial", "Cast", "Greater"])
def test_a_nan_that_decides_an_output_harms_it(p, op_type):
    p.output(p.op("Reshape", p.op(op_type, bad_root(p))))

    (damage,) = p.diagnose().damage

    assert (damage.kind, damage.through) == ("output", op_type)


def test_a_nan_that_decides_a_target_harms_the_loss(p):
    p.loss(p.op("OneHot", p.op("ArgMax", bad_root(p)), gives=[1, 0]))

    assert harmed(p) == (["loss"], "Sqrt")


def test_a_nan_that_decides_what_is_stored_harms_the_variable(p):
    p.write("assignments", p.op("ArgMin", bad_root(p)), by="AssignVariableOp")

    assert harmed(p) == (["variable"], "Sqrt")


def test_a_nan_that_decides_only_an_accuracy_is_harmless(p):
    p.metric("accuracy", p.op("Cast", p.op("ArgMax", bad_root(p)), gives=[1, 0]))

    assert p.diagnose().verdict == "harmless"


def test_an_infinity_has_its_place_in_an_order(p):
    p.output(p.op("ArgMax", p.op("Log", p.batch([0, 2]), gives=[-INF, 1])))

    assert p.diagnose().verdict == "harmless"


def test_an_infinity_has_no_integer(p):
    p.output(p.op("Cast", p.op("Log", p.batch([0, 2]), gives=[-INF, 1])))

    assert harmed(p) == (["output"], "Log")


def test_a_program_that_tests_for_nan_is_dealing_with_it(p):
    p.op("IsNan", root := bad_root(p))
    p.output(p.op("ArgMax", root))

    assert p.diagnose().verdict == "harmless"


def test_a_comparison_that_masks_the_nan_out_is_harmless(p):
    root = bad_root(p)
    p.loss(p.op("SelectV2", p.op("Greater", root), root, p.constant(0), gives=[0, 2]))

    assert p.diagnose().verdict == "harmless"


def test_the_shape_of_a_decision_owes_nothing_to_the_nan(p):
    p.output(p.op("Shape", p.op("ArgMax", bad_root(p))))

    assert p.diagnose().verdict == "harmless"


def test_a_where_may_drop_the_rows_that_were_wrongly_decided(p):
    p.output(p.op("SelectV2", p.batch(None), p.op("ArgMax", bad_root(p)), p.batch(None)))

    assert p.diagnose().verdict == "harmless"


# Loss scaling


def scaled_run(pattern):
    """A step for each letter: `.` is applied, `o` overflows, and `z` divides by zero."""
    p = Program()
    for number, letter in enumerate(pattern):
        if number:
            p.begin()
        p.loss(x := p.batch([0 if letter == "z" else 1, 1], dtype="float16"))
        slope = p.gradient("Reciprocal", x, gives=[INF if letter == "z" else 1, 1], dtype="float16")
        gradient = p.gradient("MatMul", slope, gives=[1 if letter == "." else INF, 1])
        p.op("IsFinite", gradient)
        p.now.scaled_gradients.append(gradient)
    return p


@pytest.mark.parametrize(
    ("pattern", "verdict", "since"),
    [
        ("oooo" + "." * 20, "harmless", 0),
        ("o" * 15, "harmless", 0),
        ("o" * 30 + "...", "harmless", 0),
        ("oo" + ("." * 20 + "o") * 70, "harmless", 0),
        ("..z...", "harmless", 2),
        ("..." + "o" * 16, "harmful", 3),
        ("oo." * 40 + "...", "harmful", 0),
        ("oo...z..z..", "harmful", 5),
    ],
    ids=[
        "finds its scale", "may yet find it", "starts far too high", "keeps probing", "one zero",
        "never finds it", "skips most", "no scale helps",
    ],
)  # fmt: skip
def test_skipped_updates_are_counted_and_weighed(pattern, verdict, since):
    found = scaled_run(pattern).diagnose()

    skips = found.skipped_updates
    assert (found.verdict, skips.since.step) == (verdict, since)
    assert skips.count == len(pattern.replace(".", ""))
    if verdict == "harmful":
        assert (found.when.step, found.damage[0].kind) == (since, "updates")
        assert found.origin.op_type == ("Reciprocal" if "z" in pattern else "MatMul")
        assert f"{skips.count} of" in found.summary


def test_a_scaler_is_given_longer_while_the_run_goes_on():
    assert scaled_run("o" * 40).diagnose(ended=False).verdict == "harmless"
    assert scaled_run("o" * 70).diagnose(ended=False).verdict == "harmful"


def test_a_scaled_loss_that_overflows_is_not_the_loss(p):
    scaled = p.op("Mul", p.op("Mean", p.batch([9, 9]), gives=9), p.constant(32768), gives=INF)
    p.now.losses.append(scaled)
    p.op("IsFinite", scaled)

    assert p.diagnose().verdict == "harmless"


@given(st.integers(0, 15), st.lists(st.integers(10, 3000), max_size=200))
def test_a_scaler_that_only_finds_and_probes_its_scale_never_harms(halvings, intervals):
    counter, step = SkipCounter(), -1
    for applied in [0] * halvings + intervals:
        step += applied + 1
        counter.add(When("train", step))

    skips = counter.total(step + 1, ended=True)

    assert not (skips and skips.harmful)


# Complex numbers


def test_the_op_after_complex_tensors_is_not_blamed(p):
    spectrum = p.op("FFT", p.batch([0, 0]), dtype="complex64")
    p.loss(p.op("Real", p.op("RealDiv", spectrum, spectrum, dtype="complex64"), gives=[NAN, 1]))

    found = p.diagnose()

    assert (found.verdict, found.origin, found.gaps[0].kind) == ("harmful", None, "complex")


def test_a_nan_from_before_the_complex_tensors_is_followed_through_them(p):
    p.loss(p.op("ComplexAbs", p.op("RFFT", bad_root(p), dtype="complex64"), gives=[NAN, NAN]))

    assert harmed(p) == (["loss"], "Sqrt")


# The judgement as a whole


def test_two_faults_are_told_apart_and_the_earlier_leads(p):
    p.loss(bad_root(p))
    p.output(p.op("Log", p.batch([0, 1]), gives=[-INF, 0]))

    found = p.diagnose()

    assert [found.origin.op_type, found.further_faults[0].origin.op_type] == ["Sqrt", "Log"]


def test_judging_leaves_the_steps_as_they_were(p):
    p.metric("loss", p.loss(bad_root(p)))
    p.write("kernel", p.gradient("Mul", p.now.losses[0], gives=[NAN, NAN]))
    before = pickle.dumps(p.steps)

    assert p.diagnose() == p.diagnose()
    assert pickle.dumps(p.steps) == before


def test_a_diagnosis_cannot_be_edited(p):
    with pytest.raises(dataclasses.FrozenInstanceError):
        p.diagnose().summary = "something else"


def test_judging_loads_no_reader():
    code = "import sys, tests.judgement.by_hand; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()

    assert "tfdbg_triage.analysis.harm" in loaded
    assert not {"tensorflow", "tfdbg_triage.tfdbg2", "tfdbg_triage.dump"} & set(loaded)
