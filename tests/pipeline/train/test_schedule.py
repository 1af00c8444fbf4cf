import pytest

from crossfuse.pipeline.config.training import TrainConfig
from crossfuse.pipeline.train.schedule import Schedule, parts_per_epoch

LOSSES = [0.5, 0.6, 0.4, 0.4, 0.7, 0.8, 0.9, 0.1]


def run(**options):
    schedule = Schedule(TrainConfig(**options), 10, monitor=options.get("monitor", "logloss"))
    while not schedule.finished:
        loss = LOSSES[schedule.standing.epochs_done]
        schedule.record({"logloss": loss, "auc": loss})
    return schedule


@pytest.mark.parametrize(
    ("options", "epochs", "best"),
    [
        ({}, 6, 3),
        ({"patience": 1}, 2, 1),
        ({"max_epochs": 4}, 4, 3),
        ({"epochs": 8}, 8, 8),
        ({"monitor": "auc", "patience": 2}, 4, 2),
    ],
)
def test_when_training_stops(options, epochs, best):
    schedule = run(**options)
    assert (schedule.standing.epochs_done, schedule.standing.best_epoch) == (epochs, best)


@pytest.mark.parametrize(("parts", "validations"), [(3, 7), (1, 9)])
def test_within_epochs_a_tiny_gain_is_kept_but_does_not_prolong_the_run(parts, validations):
    # The fourth is a gain on the first, by small steps.
    losses = [0.5, 0.4998, 0.4996, 0.4994, 0.6, 0.4993, 0.6, 0.6, 0.6]
    schedule, bests = Schedule(TrainConfig(), 12, parts=parts), []
    while not schedule.finished:
        bests.append(schedule.record({"logloss": losses[len(bests)]}))
    assert len(bests) == validations
    assert bests[:7] == [True, True, True, True, False, True, False]


def test_rates():
    assert run().rate_factor(60) == pytest.approx(0.3**4)
    assert run(schedule="constant").rate_factor(60) == 1
    cosine = run(schedule="cosine", epochs=2)
    assert [cosine.rate_factor(step) for step in (0, 10, 20)] == pytest.approx([1, 0.5, 0])
    warm = Schedule(TrainConfig(warmup_steps=3), 10)
    assert [warm.rate_factor(step) for step in range(5)] == [0.25, 0.5, 0.75, 1, 1]


@pytest.mark.parametrize(
    ("rows", "options", "parts"),
    [(50_000, {}, 1), (700_000, {}, 3), (10**9, {}, 4), (10**9, {"epochs": 2}, 1)],
)
def test_large_data_validates_within_an_epoch(rows, options, parts):
    assert parts_per_epoch(TrainConfig(**options), rows, steps=100) == parts
