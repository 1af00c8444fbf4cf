import json
import re
from dataclasses import fields
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from crossfuse.models.catalog import CATALOG
from crossfuse.pipeline.config import schema
from crossfuse.pipeline.config.file import load_config, parse_config
from crossfuse.pipeline.errors import InputError

TEXT = """\
name: 007
data: {train: rows, label: no, positive: yes}
features:
  on: id
  ad.size: &shared {kind: id, size: 10}
  ad: *shared
  user.age: number
train:
"""


@pytest.fixture
def load(tmp_path):
    def load(*overrides, text=TEXT, encoding="utf-8"):
        (tmp_path / "c.yaml").write_text(text, encoding=encoding)
        return load_config(tmp_path / "c.yaml", overrides)

    return load


def test_text_stays_text(load):
    config = load()
    assert (config.name, config.data.label, config.data.positive) == ("007", "no", "yes")
    assert list(config.features) == ["on", "ad.size", "ad", "user.age"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_windows_saves_it(load, encoding):
    assert load(text=TEXT.replace("\n", "\r\n"), encoding=encoding) == load()


def test_overrides(load):
    config = load(
        "model.type=drim",
        "model.cin_layers=[8, 4]",
        "model.batch_norm=false",
        "train.learning_rate=1e-4",
        "data.positive=>50K",
        "data.valid=*/day=1 #2.parquet",
        "data.train=[a, b]",
        "features.user.age.encoding=log",
        "features.ad.size.size=99",
        "features.on=null",
    )
    assert (config.model.cin_layers, config.model.batch_norm) == ((8, 4), False)
    assert config.train.learning_rate == 0.0001
    data = config.data
    assert (data.positive, data.valid) == (">50K", [f"{Path.cwd()}/*/day=1 #2.parquet"])
    assert data.train == [f"{Path.cwd()}/a", f"{Path.cwd()}/b"]
    assert config.features["user.age"].encoding == "log"
    assert (config.features["ad.size"].size, config.features["ad"].size) == (99, 10)
    assert "on" not in config.features


def test_another_kind_drops_the_keys_of_the_old_one(load):
    assert load("features.ad.kind=number").features["ad"].encoding == "piecewise"
    assert load("features.ad.kind=ids").features["ad"].size == 10


def test_a_column_whose_name_ends_like_a_key_is_taken_whole(load):
    features = load("features.ad.size=number").features
    assert (features["ad.size"].kind, features["ad"].size) == ("number", 10)


@pytest.mark.parametrize("key", ["cluster.sharding", "features.on.sharding"])
def test_column_wise_sharding_with_row_wise_adagrad_is_refused(load, key):
    load(f"{key}=column_wise")
    with pytest.raises(InputError, match=f"{key} column_wise would give each slice"):
        load(f"{key}=column_wise", "train.table_optimizer=rowwise_adagrad")


def test_null_restores_a_default(load):
    assert load("train.patience=9", "train.patience=null", "train.epochs=2").train.patience == 3


@pytest.mark.parametrize("overrides", [[], ["train.epochs=2", "data.valid=v", "model.type=drim"]])
def test_the_resolved_config_loads_as_the_same(load, overrides):
    resolved = load(*overrides).resolved()
    assert load(text=yaml.safe_dump(resolved)).resolved() == resolved


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=3", "Did you mean 'train.epochs'?"),
        ("trian.epochs=3", "Did you mean 'train'?"),
        ("epochs=3", "Did you mean 'train.epochs'?"),
        ("model.embeding_dim=3", "Did you mean 'model.embedding_dim'?"),
        ("model.batch_size=3", "Did you mean 'train.batch_size'?"),
        ("features.on.sise=3", "Did you mean 'features.on.size'?"),
        ("features.user.aeg=null", "Did you mean 'user.age'?"),
        ("cluster.zzz=1", "The keys here are workers, device, "),
        ("model.type=dcm", "Did you mean 'dcn'?"),
        ("model.cin_layers=[8]", "applies only to model.type xdeepfm, drim"),
        ("model.hidden_layers=8", "should be a list"),
        ("model.hidden_layers=[8", "can't read"),
        ("model.dropout=1", "below 1"),
        ("train.epochs=0", "train.epochs should be greater than 0, not '0'"),
        ("train.epochs=many", "train.epochs should be a valid integer, not 'many'"),
        ("train.learning_rate=inf", "finite"),
        ("train={epochs: 2, patience: 1}", "patience has no effect with train.epochs"),
        ("speed.compile=auot", "true, auto or false"),
        ("speed.cache=true", "must be a folder"),
        ("cluster.device=gpu", "'auto', 'cpu' or 'cuda'"),
        ("features.on.bins=4", "bins has no effect with encoding vocabulary"),
        ("features.on.encoding=log", "one of vocabulary, exact, hash"),
        ("features.on={kind: id, encoding: exact, size: 9}", "size has no effect"),
        ("features.on.table=add", "Did you mean 'ad'?"),
        ("features.on.table=user.age", "another feature of ids"),
        ("features.ad.table=on", "size has no effect in the table of 'on'"),
        ("features.on={kind: id, gpu_cache: 0.1, sharding: data_parallel}", "not copied"),
        ("cluster={workers: 2, min_workers: 3}", "must not be above workers"),
        ("checkpoint.path=s3://key:secret@host/bucket", "with no host or password"),
        ("data.train=hdfs://bucket", "Give a path, or an s3://"),
        ("features.no=id", "the label 'no' is also listed"),
        ("data.label=null", "data.label is missing"),
        ("name=a/b", "name: use up to"),
        ("name.x=1", "single value"),
        ("version=2", "upgrade crossfuse"),
        ("train.epochs", "KEY=VALUE"),
    ],
)
def test_a_bad_override_is_explained(load, override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(override)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no config keys"),
        ("a: 1\n\tb: 2", "line 2"),
        (TEXT + "name: again", "line 9: 'name' is set twice"),
        (TEXT.replace("label", "lable"), "Did you mean 'data.label'?"),
        ("name: !!python/object/apply:os.getcwd []", "line 1"),
    ],
)
def test_a_bad_file_is_explained(load, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(text=text)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], ((256, 128, 64), 0.2, 4, 0.005)),
        (["defaults=1"], ((256, 256, 256), 0.4, 1, 0.02)),
        (["model.dropout=0.4", "model.linear_gain=2"], ((256, 128, 64), 0.4, 2, 0.01)),
        (["model.type=ple"], ((128,), 0.2, 4, 0.005)),
        (["model.type=drim", "model.towers=explicit"], ((256, 256, 256), 0.4, 1, 0.05)),
    ],
)
def test_a_deep_model_s_defaults(overrides, expected):
    tree = {"name": "n", "data": {"train": "rows", "label": "y"}}
    config = parse_config(tree, overrides, "test")
    model, rate = config.model, config.train.table_learning_rate
    assert (model.hidden_layers, model.dropout, model.linear_gain, rate) == expected
    assert parse_config(config.resolved(), [], "test").resolved() == config.resolved()


def test_the_reference_lists_every_key():
    sections = {
        "": ["name", "version", "defaults"],
        "data.": schema.DataConfig.model_fields,
        "features.COL.": schema.FeatureConfig.model_fields,
        "model.": [field.name for options in CATALOG.values() for field in fields(options)],
        "train.": schema.TrainConfig.model_fields,
        "cluster.": schema.ClusterConfig.model_fields,
        "speed.": schema.SpeedConfig.model_fields,
        "checkpoint.": schema.CheckpointConfig.model_fields,
        "tracking.": schema.TrackingConfig.model_fields,
        "nightly.": schema.NightlyConfig.model_fields,
        "checks.": schema.ChecksConfig.model_fields,
        "gate.": schema.GateConfig.model_fields,
    }
    reference = (Path(__file__).parents[3] / "docs/config.md").read_text()
    documented = set(re.findall(r"^\| `([\w.]+)` \|[^|\n]*\|[^|\n]+\|$", reference, re.MULTILINE))
    assert documented == {prefix + key for prefix, keys in sections.items() for key in keys}


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (TEXT + "#" * (2 << 20), "limit of 2 MB"),
        (TEXT + "  seed: " + "[" * 5000, "nested over 32"),
        (LAUGHS, "200,000 values"),
        ("name: &itself [*itself]", "200,000 values"),
    ],
    ids=["size", "depth", "aliases", "a cycle"],
)
def test_past_a_limit(load, text, words):
    with pytest.raises(InputError, match=words):
        load(text=text)


SECTIONS = ["data", "train", "model", "cluster", "speed", "checkpoint", "nightly", "checks", "gate"]
KEYS = [
    f"{s}.{key}"
    for s in SECTIONS
    if s != "model"
    for key in schema.Config.model_fields[s].annotation.model_fields
]
KEYS += [f"model.{field.name}" for options in CATALOG.values() for field in fields(options)]
KEYS += [f"features.on.{key}" for key in schema.FeatureConfig.model_fields]
KEYS += [*schema.Config.model_fields, "features.on", "features.new"]
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
SCALARS |= st.sampled_from(["id", "ids", "vector", "time", "hash", "drim", "ad", "\0", "~x", "a:b"])
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["kind", "type", "label", "x"]), inner)
    ),
    max_leaves=4,
)


def loads_whole_or_is_refused(folder, text, overrides):
    (folder / "c.yaml").write_text(text)
    try:
        config = load_config(folder / "c.yaml", overrides)
    except InputError:
        return
    (folder / "c.yaml").write_text(yaml.safe_dump(config.resolved(), sort_keys=False))
    assert load_config(folder / "c.yaml").resolved() == config.resolved()


@settings(max_examples=400)
@given(st.lists(st.tuples(st.sampled_from(KEYS), VALUES), min_size=1, max_size=2))
def test_any_override_loads_and_repeats_or_is_refused(tmp_path_factory, changes):
    overrides = [f"{key}={v if isinstance(v, str) else json.dumps(v)}" for key, v in changes]
    loads_whole_or_is_refused(tmp_path_factory.getbasetemp(), TEXT, overrides)


@settings(max_examples=300)
@given(
    st.integers(0, len(TEXT)), st.integers(0, 5), st.text(" \n\t:-[]{},&*!?|>#'\"<a1", max_size=5)
)
def test_any_typo_loads_and_repeats_or_is_refused(tmp_path_factory, place, removed, typed):
    text = TEXT[:place] + typed + TEXT[place + removed :]
    loads_whole_or_is_refused(tmp_path_factory.getbasetemp(), text, ["features.on.size=9"])


@pytest.mark.parametrize(("key", "words"), [("train.epochs", "indented"), ("a.b", "keys here")])
def test_a_dotted_key_in_a_file(tmp_path, key, words):
    (tmp_path / "c.yaml").write_text(f"{key}: 3\n{TEXT}")
    with pytest.raises(InputError, match=words):
        load_config(tmp_path / "c.yaml")


@pytest.mark.parametrize(
    ("overrides", "ignored"),
    [
        (["model.type=lstm", "features.review.ngrams=2"], ["features.review.ngrams"]),
        (["model.type=lr", "train.table_l2=1"], ["train.table_l2"]),
        (["model.type=fm", "features.review.ngrams=2", "train.table_l2=1"], []),
        (["model.type=textcnn", "features.review.ngrams=3"], []),
    ],
)
def test_a_key_that_the_model_ignores_gets_a_warning(overrides, ignored, caplog):
    tree = {"name": "a", "data": {"train": "a", "label": "y"}, "features": {"review": "text"}}
    parse_config(tree, overrides, "").warn_of_ignored_keys()
    assert [message.split()[0] for message in caplog.messages] == ignored


def test_a_night_s_unset_keys_follow_the_defaults_of_its_release(load):
    def keys(*overrides):
        config = load(*overrides)
        return config.nightly.table_rate_factor, config.gate.max_days

    assert (keys(), keys("defaults=1")) == ((1, 14), (0.25, 1))
    assert keys("defaults=1", "nightly.table_rate_factor=1", "gate.max_days=14") == (1, 14)
