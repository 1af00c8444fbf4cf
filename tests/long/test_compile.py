import gzip
import os
import shutil
from functools import partial

import pytest
from samples import click_config, make_setup
from training import train

from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.train.events import Traced

SHORT = ["train.epochs=1", "train.batch_size=80", "model.dropout=0"]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return click_config(tmp_path_factory.mktemp("clicks"))


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_compiled_towers_train_the_same_model(config):
    options = [*SHORT, "model.hidden_layers=[8]", "model.batch_norm=false"]
    compiled = train(make_setup(config, *options, "speed.compile=true", "speed.profile=true"))
    (traced,) = (event for event in compiled.events if isinstance(event, Traced))
    assert b"CompiledFunctionBackward" in gzip.decompress(traced.trace)
    assert compiled.scores == pytest.approx(train(make_setup(config, *options)).scores, abs=1e-4)


def no_compiler(folder):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    from torch._inductor import config

    config.cpp.cxx = ("no-such-compiler",)


def test_compiling_without_a_compiler_is_refused(config, tmp_path):
    with pytest.raises(InputError, match=r"speed.compile failed.*C\+\+ compiler"):
        train(
            make_setup(config, *SHORT, "speed.compile=true"), set_up=partial(no_compiler, tmp_path)
        )
