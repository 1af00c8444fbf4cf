from crossfuse.pipeline.metrics.scorecard import no_better_than_constant


def test_a_label_that_is_no_better_than_a_constant_is_named():
    metrics = {"normalized_entropy": 0.9, "a_normalized_entropy": 1.01, "b_r2": -0.1, "c_r2": 0.2}
    assert no_better_than_constant(["y", "a", "b", "c"], metrics) == ["a", "b"]
