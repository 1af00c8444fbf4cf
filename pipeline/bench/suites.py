"""Which contenders each suite compares. The first of each list is ours."""

from crossfuse.pipeline.bench.timing import Contender

Contests = dict[str, list[Contender]]
JOB_STEPS = 300
# Each suite, and the models whose steps or towers it times.
MODELS = {
    "towers": ["dcn", "xdeepfm"],
    "step": ["dcn", "xdeepfm", "drim"],
    "reader": [],
    "job": ["dcn"],
    "workers": ["dcn", "drim"],
    "rows": ["dcn"],
}
SUITES = tuple(MODELS)
# The last takes a quarter of an hour on two cores.
USUAL_SUITES = SUITES[:-1]


def contests_of(suite: str, peers: str | None, has_fuxictr: bool) -> Contests:
    """A suite's contenders, by the work that they do. `peers` is their environment's Python."""
    if suite == "towers":
        return {
            kind: [
                Contender("crossfuse", "plain", "tower", (kind, True), model=model),
                Contender("textbook", "plain", "tower", (kind, False)),
            ]
            for kind, model in {"cin": "xdeepfm", "cross": "dcn"}.items()
        }
    if suite == "step":
        contests = {f"{m} step": _steps(m, peers, has_fuxictr) for m in MODELS[suite]}
        contests["dcn step"].append(_step("tables ×10", "dcn", 10))
        return contests
    if suite == "reader":
        decoding = Contender("pyarrow decoding", "plain", "decoding")
        return {
            f"reader, {encoding}": [Contender("crossfuse", "ours", "reader", (scale,)), decoding]
            for encoding, scale in {"hash": 1, "vocabulary": None}.items()
        }
    if suite == "job":
        job = Contender("crossfuse", "ours", "job", ("dcn", JOB_STEPS))
        return {"dcn job": [job, _step("bare step", "dcn")]}
    if suite == "workers":
        sizes = {"two workers": 2, "one worker": 1}
        return {
            f"{model} workers": [
                Contender(name, "ours", "workers", (model, sizes[name])) for name in sizes
            ]
            for model in MODELS[suite]
        }
    steps = {"rows ×10": 2 * JOB_STEPS, "rows ×1": JOB_STEPS // 5}
    return {"dcn rows": [Contender(name, "ours", "job", ("dcn", steps[name])) for name in steps]}


def _step(name: str, model: str, table_scale: int = 1) -> Contender:
    return Contender(name, "ours", "step", (model, table_scale), model=model)


def _steps(model: str, peers: str | None, has_fuxictr: bool) -> list[Contender]:
    contenders = [_step("crossfuse", model)]
    if peers and model != "drim":
        if has_fuxictr:
            contenders.append(Contender("FuxiCTR", "peers", "fuxictr", (model,), peers))
        return [*contenders, Contender("DeepCTR-Torch", "peers", "deepctr", (model,), peers)]
    return [*contenders, Contender("eager TorchRec", "plain", "eager_torchrec", (model,))]
