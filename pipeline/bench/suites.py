"""Who races whom. The first contender of each race is ours."""

from crossfuse.pipeline.bench.race import Contender

Races = dict[str, list[Contender]]
SUITES = ("towers", "step", "reader", "job")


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
    job, step = (
        Contender(name, "ours", function, ("dcn",))
        for name, function in (("crossfuse", "job"), ("bare step", "step"))
    )
    return {"dcn job": [job, step]}


def _steps(model: str, peers: str | None, has_fuxictr: bool) -> list[Contender]:
    contenders = [Contender("crossfuse", "ours", "step", (model,))]
    if peers and model != "drim":
        contenders += [Contender("FuxiCTR", "peers", "fuxictr", (model,), peers)] * has_fuxictr
        return [*contenders, Contender("DeepCTR-Torch", "peers", "deepctr", (model,), peers)]
    return [*contenders, Contender("eager TorchRec", "plain", "eager_torchrec", (model,))]
