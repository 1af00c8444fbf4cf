"""Who races whom. The first contender of each race is ours."""

from crossfuse.pipeline.bench.race import Contender

Races = dict[str, list[Contender]]
SUITES = ("towers", "step", "reader", "job", "workers", "rows")
# The last takes a quarter of an hour on two cores.
USUAL_SUITES = SUITES[:-1]
JOB_STEPS = 300


def races_of(suite: str, peers: str | None, has_fuxictr: bool) -> Races:
    """`peers` is the Python of their environment."""
    if suite == "towers":
        forms = {"crossfuse": True, "textbook": False}
        return {
            kind: [Contender(name, "plain", "tower", (kind, forms[name])) for name in forms]
            for kind in ("cin", "cross")
        }
    if suite == "step":
        races = {f"{m} step": _steps(m, peers, has_fuxictr) for m in ("dcn", "xdeepfm", "drim")}
        races["dcn step"].append(Contender("tables ×10", "ours", "step", ("dcn", 10)))
        return races
    if suite == "reader":
        decoding = Contender("pyarrow decoding", "plain", "decoding")
        return {
            f"reader, {encoding}": [Contender("crossfuse", "ours", "reader", (scale,)), decoding]
            for encoding, scale in {"hash": 1, "vocabulary": None}.items()
        }
    if suite == "job":
        job = Contender("crossfuse", "ours", "job", ("dcn", JOB_STEPS))
        return {"dcn job": [job, Contender("bare step", "ours", "step", ("dcn",))]}
    if suite == "workers":
        sizes = {"two workers": 2, "one worker": 1}
        return {
            f"{model} workers": [
                Contender(name, "ours", "workers", (model, sizes[name])) for name in sizes
            ]
            for model in ("dcn", "drim")
        }
    steps = {"rows ×10": 2 * JOB_STEPS, "rows ×1": JOB_STEPS // 5}
    return {"dcn rows": [Contender(name, "ours", "job", ("dcn", steps[name])) for name in steps]}


def _steps(model: str, peers: str | None, has_fuxictr: bool) -> list[Contender]:
    contenders = [Contender("crossfuse", "ours", "step", (model,))]
    if peers and model != "drim":
        contenders += [Contender("FuxiCTR", "peers", "fuxictr", (model,), peers)] * has_fuxictr
        return [*contenders, Contender("DeepCTR-Torch", "peers", "deepctr", (model,), peers)]
    return [*contenders, Contender("eager TorchRec", "plain", "eager_torchrec", (model,))]
