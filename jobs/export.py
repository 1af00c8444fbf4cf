"""`crossfuse export`"""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from crossfuse.jobs.evaluate import evaluate
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.export.int8 import write_int8_tables
from crossfuse.pipeline.export.onnx_graph import write_onnx
from crossfuse.pipeline.export.onnx_inputs import specification
from crossfuse.pipeline.serve.blocks import TABLE_FILES
from crossfuse.pipeline.serve.predictor import Predictor
from crossfuse.pipeline.storage.locations import Folder, absolute
from crossfuse.pipeline.storage.outputs import kind_of, publish, scratch_folder
from crossfuse.pipeline.tracking.packaging import DATA_FOLDER, packaging
from crossfuse.pipeline.tracking.registry import open_model

ONNX_FILE, SPECIFICATION_FILE, EXPORT_FILE = "model.onnx", "encoders.json", "export.json"


@dataclass(frozen=True)
class ExportResult:
    """`changes` has each metric of the export less the model's, on the rows that were given."""

    output: str
    onnx: str | None
    table_bytes: int
    original_table_bytes: int
    changes: dict[str, float] | None


def export(
    model: str | Path,
    output: str | Path,
    *,
    onnx: bool = True,
    int8: bool = False,
    data: str | Path | None = None,
    force: bool = False,
) -> ExportResult:
    """Writes a folder that `load`, `predict` and MLflow open, with an ONNX graph in it.

    With `int8`, the tables take a byte a value, and the labelled rows in `data` show the cost.
    """
    if data is not None and not int8:
        raise InputError("--data has no effect without --int8. Remove it.")
    if kind := kind_of(str(output)):
        if kind == "file" or EXPORT_FILE not in Folder(absolute(str(output))).names():
            raise InputError(f"{output} exists, and is not an export. Choose another.")
        if not force:
            raise InputError(f"{output} exists. Choose another, or add --force to replace it.")
    with open_model(model) as source, scratch_folder(str(output)) as made:
        _copy(source, made, int8)
        exported, changes = Predictor(made / DATA_FOLDER), None
        if data is not None:
            before, after = (evaluate(each.path, data).metrics for each in (source, exported))
            pairs = {name: (before[name], after[name]) for name in before}
            changes = {n: b - a for n, (a, b) in pairs.items() if a is not None and b is not None}
        if onnx:
            write_onnx(exported, made / ONNX_FILE)
            _write_json(made / SPECIFICATION_FILE, specification(exported.spec, DATA_FOLDER))
        sizes = [sum(table.bytes for table in each.tables) for each in (exported, source)]
        _write_json(made / EXPORT_FILE, {"format": 1, "model": str(model), "changes": changes})
        publish(made, str(output))
    graph = f"{str(output).rstrip('/')}/{ONNX_FILE}" if onnx else None
    return ExportResult(str(output), graph, sizes[0], sizes[1], changes)


def _copy(source: Predictor, into: Path, int8: bool) -> None:
    """Copies a model with its MLflow files. A registered one keeps the code that it carries."""
    root = source.path.absolute().parent.parent
    if (root / "MLmodel").is_file() and root / DATA_FOLDER == source.path.absolute():
        for name in ("MLmodel", "conda.yaml", "python_env.yaml", "requirements.txt"):
            shutil.copyfile(root / name, into / name)
        shutil.copytree(root / "code", into / "code", ignore=shutil.ignore_patterns("__pycache__"))
    else:
        with packaging([*source.encoders.roles], source.spec.options.type, source.target) as files:
            for name, read in files.items():
                Folder(str(into)).write(name, read())
    skipped = shutil.ignore_patterns(f"{TABLE_FILES}*") if int8 else None
    shutil.copytree(source.path, into / DATA_FOLDER, ignore=skipped, dirs_exist_ok=True)
    if int8:
        write_int8_tables(source, into / DATA_FOLDER)


def _write_json(path: Path, contents: object) -> None:
    path.write_text(json.dumps(contents, indent=1) + "\n", encoding="utf-8")
