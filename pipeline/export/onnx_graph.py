"""A model as one ONNX graph, from table rows and scaled numbers to its scores."""

import logging
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crossfuse.models.inputs import Inputs
from crossfuse.pipeline.errors import RunError
from crossfuse.pipeline.export.onnx_inputs import PADDING, input_of, onnx_inputs
from crossfuse.pipeline.export.onnx_tables import GraphTable, point_at_files
from crossfuse.pipeline.serve.predictor import Predictor, answer_names

OPSET, TOLERANCE = 20, 1e-4
# Tables up to this size are copied into the graph's file, which takes thrice their memory.
INLINE_BYTES = 1 << 30

Arrays = dict[str, np.ndarray]


def write_onnx(predictor: Predictor, path: Path) -> None:
    """Writes the graph, and raises RunError if ONNX Runtime scores it differently.

    The model's files must lie in the graph's folder.
    """
    import onnx

    is_inline = sum(table.bytes for table in predictor.tables) <= INLINE_BYTES
    # Scored before the tracing, which would otherwise fill the kernels' caches with its fakes.
    samples = [_made_up(predictor, 1, 1), _made_up(predictor, 33, 12)]
    expected = [
        (onnx_inputs(own), predictor.answers(predictor.outputs_of(own.columns))) for own in samples
    ]
    example = {k: torch.from_numpy(v) for k, v in onnx_inputs(_made_up(predictor, 5, 7)).items()}
    rows = torch.export.Dim("rows")
    shapes = [
        {0: rows} | ({1: torch.export.Dim.DYNAMIC} if name.startswith("list") else {})
        for name in example
    ]
    names = [name for pair in answer_names(predictor.target) for name in pair if name]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                _Graph(predictor, [*example], is_inline).eval(),
                tuple(example.values()),
                input_names=[*example],
                output_names=names,
                dynamic_shapes=(tuple(shapes),),
                opset_version=OPSET,
                # It would reshape an empty input to [-1, 0]. ONNX Runtime optimises as it loads.
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise RunError(f"These towers have no ONNX form ({cause}). Add --no-onnx.") from error
    assert program is not None
    if not is_inline:
        point_at_files(program.model, path.parent, predictor.path)
    # The program's own `save` would write the tables again.
    onnx.save(program.model_proto, path)
    _verify(path, expected)


class _Graph(nn.Module):
    def __init__(self, predictor: Predictor, names: list[str], is_inline: bool) -> None:
        super().__init__()
        self._predictor, self._names, self.network = predictor, names, predictor.network
        pairs = zip(predictor.tables, predictor.encoders.tables, strict=True)
        self.tables = nn.ModuleList(
            GraphTable(table, own.table_rows, is_inline) for table, own in pairs
        )

    def forward(self, *values: Tensor) -> tuple[Tensor, ...]:
        outputs = self.network.predict(self._look_up(dict(zip(self._names, values, strict=True))))
        answers = []
        for place, (_, decision) in enumerate(answer_names(self._predictor.target)):
            own = outputs[:, place]
            answers += [own.sigmoid(), own >= self.network.threshold[place]] if decision else [own]
        return tuple(answers)

    def _look_up(self, given: dict[str, Tensor]) -> Inputs:
        encoders, widths = self._predictor.encoders, self._predictor.spec.widths
        sums, lengths, tokens = [], [], []
        for field, (name, column) in enumerate(input_of(encoders)[: len(encoders.lookups)]):
            table = self.tables[encoders.table_of_field[field]]
            ids = given[name] if column is None else given[name][:, column : column + 1]
            is_there = (ids != PADDING).float()
            rows = table(ids.clamp(min=0)) * is_there[..., None] if column is None else table(ids)
            lengths.append(is_there.sum(1))
            if field < self.network.shape.bags:
                sums.append(rows.sum(1))
            else:
                tokens.append(rows[..., : widths[field]])
        count = next(iter(given.values())).shape[0]
        scaled = given.get("numbers", torch.zeros(count, 0))
        numbers = torch.stack([torch.where(scaled.isnan(), 0, scaled), scaled.isnan().float()], 2)
        longest = tokens[0].shape[1] if tokens else 0
        for own in tokens[1:]:
            longest = torch.sym_max(longest, own.shape[1])
        padded = [F.pad(own, (0, 0, 0, longest - own.shape[1])) for own in tokens]
        return self._predictor.build_inputs(
            torch.cat(sums, 1) if sums else None,
            torch.stack(lengths, 1) if lengths else torch.zeros(count, 0),
            numbers,
            torch.stack(padded, 1) if padded else None,
        )


def _made_up(predictor: Predictor, rows: int, longest: int) -> pa.RecordBatch:
    """Random encoded rows. Their lists differ in length, so that the graph assumes no length."""
    random, columns = np.random.default_rng(0), []
    for place, encoder in enumerate(predictor.encoders.lookups):
        is_list = encoder.kind == "ids"
        most = longest + place if is_list and longest > 1 else 1
        lengths = np.linspace(1, most, rows).astype(int)
        ids = pa.array(random.integers(encoder.table_rows, size=lengths.sum(), dtype=np.int32))
        offsets = np.append(0, lengths.cumsum())
        columns.append(pa.LargeListArray.from_arrays(offsets, ids) if is_list else ids)
    for _ in (*predictor.encoders.scaled, *predictor.encoders.piecewise):
        numbers = np.where(random.random(rows) < 0.2, np.nan, random.normal(size=rows))
        columns.append(pa.array(numbers.astype(np.float32)))
    return pa.record_batch(columns, [str(place) for place in range(len(columns))])


def _verify(path: Path, expected: list[tuple[Arrays, Arrays]]) -> None:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        runs = [(n, session.run([n], inputs)[0], ours) for inputs, ours in expected for n in ours]
    # Its errors have no base class of their own.
    except Exception as error:
        raise RunError(f"ONNX Runtime can't run these towers ({error}). Add --no-onnx.") from error
    for name, found, answers in runs:
        if answers[name].dtype != bool:
            gap = np.abs(found - answers[name]).max() / max(np.abs(answers[name]).max(), 1)
            if not gap <= TOLERANCE:
                raise RunError(f"In ONNX Runtime, {name} is off by {gap:.2g}. Add --no-onnx.")
