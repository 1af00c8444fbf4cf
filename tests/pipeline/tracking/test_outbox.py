"""Only an outage is tried again, and no log entry or plot can cost a run its model."""

import pytest
from samples import click_config
from servers import free_port
from training import train

import crossfuse
from crossfuse.pipeline.config.file import load_config
from crossfuse.pipeline.driver import fitted_setup
from crossfuse.pipeline.errors import OutageError
from crossfuse.pipeline.tracking import outbox
from crossfuse.pipeline.tracking.store import connect
from crossfuse.pipeline.train.prepare import check_data
from crossfuse.pipeline.train.run_record import StoredRun


def attempts(call, kind, message):
    calls = []
    with pytest.raises(crossfuse.RunError, match=message) as raised:
        outbox.retrying(lambda: (calls.append(1), call()), patience=0.3)
    assert type(raised.value) is kind
    return len(calls)


def test_a_server_that_is_down_is_tried_again(monkeypatch):
    monkeypatch.setattr(outbox, "ROUND_SECONDS", 0.01)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    assert attempts(connect().search_experiments, OutageError, "doesn't answer") > 1


def test_a_bug_and_a_refusal_are_not():
    assert attempts(lambda: 1 / 0, crossfuse.RunError, "ZeroDivisionError") == 1
    assert attempts(lambda: connect().get_run("none"), crossfuse.RunError, "not found") == 1


def test_an_entry_that_fails_is_left_out_and_the_next_is_sent(caplog):
    box, sent = outbox.Outbox(lambda: None), []
    box.add(lambda: 1 / 0)
    box.add(lambda: sent.append("next"))
    box.close(patience=60)
    assert sent == ["next"]
    assert "ZeroDivisionError: division by zero. That entry is left out" in caplog.text


def test_a_model_is_registered_though_its_plots_fail(tmp_path, monkeypatch, caplog):
    data = check_data(load_config(click_config(tmp_path, rows=300), ["train.epochs=1"]))
    stored = StoredRun.create(data, uses_mlflow_server=False)
    trained = train(fitted_setup(stored, data))
    stored.record.started, stored.record.outcome = trained.started, trained.outcome
    stored.save()
    monkeypatch.setattr("matplotlib.figure.Figure", None)

    result = crossfuse.train(resume=str(stored.folder.root))

    assert result.model_uri == "models:/clicks/1"
    assert caplog.text.count("A plot is left out: TypeError") == 2
