"""Records a model's outputs, and replays them without its weights."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bias_lab.course.profiles.base import get_environment_setting
from bias_lab.course.recorded_model import OutputStore, create_recorded_model
from bias_lab.course.recording_files import (
    SourceModel,
    get_model_directory,
    get_part_path,
    is_part,
    read_metadata,
    read_outputs,
    write_part,
)
from bias_lab.errors import BiasLabError, UnsupportedError
from bias_lab.models import LanguageModel, get_router, load_model, require_weights
from bias_lab.paths import RECORDING_DIRECTORY, check_replaceable, check_writable


def load_recorded_model(
    name: str,
    *,
    revision: str | None = None,
    dtype: str | None = None,
    directory: str | os.PathLike[str] = RECORDING_DIRECTORY,
) -> LanguageModel:
    """Load a model that replays recorded outputs, with no weights, no network and no torch.

    A request that was not recorded raises BiasLabError. With BIAS_LAB_PROFILE=live, this function returns
    the real model instead, at the recorded revision and in BIAS_LAB_DTYPE or else `dtype="auto"`.

    Args:
        name: The model's Hub id, or the name under which it was recorded.
        revision: The recorded revision or a prefix of it. It is needed only if there are several.
        dtype: The recorded dtype or quantization. It is needed only if there are several.
        directory: The `directory` of `record_outputs`. The default holds the shipped recordings.

    Returns:
        The model. Its repr and its `origin` give the revision and the dtype of the source.

    Raises:
        BiasLabError: If no recording matches the arguments, or several do, or a file is damaged.
    """
    directory = Path(directory).expanduser()
    recordings: dict[Path, SourceModel] = {}
    for path in sorted(get_model_directory(directory, name).glob("*/*.parquet")):
        source, _ = read_metadata(path)
        is_revision = (source.origin["revision"] or "").startswith(revision or "")
        if source.name == name and is_revision and dtype in (None, source.precision):
            _check_same_source(path, source, recordings.setdefault(path.parent, source))
    if get_environment_setting("PROFILE") == "live":
        return _load_live_model(name, revision, list(recordings.values()))
    if not recordings:
        available = sorted({str(read_metadata(path)[0]) for path in directory.glob("*/*/*.parquet")})
        raise BiasLabError(
            f"{directory} has no recording of {name!r} with revision={revision!r} and dtype={dtype!r}; use "
            f"bl.load_model({name!r}). Its recordings are: {'; '.join(available) or 'none'}."
        )
    if len(recordings) > 1:
        sources = "; ".join(map(str, recordings.values()))
        raise BiasLabError(f"{name} has several recordings; select one with revision= or dtype=: {sources}.")
    [(recording_directory, source)] = recordings.items()
    store = OutputStore(source)
    for path in sorted(recording_directory.glob("*.parquet")):
        store.outputs |= read_outputs(path)
    return create_recorded_model(store)


@contextmanager
def record_outputs[M: LanguageModel](
    model: M,
    directory: str | os.PathLike[str],
    part_name: str,
    *,
    include_text: bool = False,
    name: str | None = None,
    dtype: str | None = None,
) -> Iterator[M]:
    """Record the outputs that a block of code gets from a model, whether computed or read from the cache.

    Args:
        model: A causal, encoder-decoder or served model.
        directory: The directory of recordings, for `load_recorded_model`.
        part_name: The name of the file that this block writes when it ends without an exception. It replaces
            an earlier part of that name, and leaves the model's other parts unchanged.
        include_text: Whether to store replies, which can quote their prompts, and a few of the prompts.
            Otherwise the file holds only hashes and numbers.
        name: The name to record the model under, such as the Hub id of a served model.
        dtype: The type of a served model's weights, such as "Q8_0 GGUF", which servers don't report.

    Yields:
        The model to use in the block. It returns the outputs of `model` unchanged. The outputs of its pruned
        and otherwise edited copies are recorded too.

    Raises:
        BiasLabError: If the part can't be written, or the recording's other parts are of another model.
    """
    source = _describe_source(model, name, dtype)
    path = get_part_path(Path(directory).expanduser(), source, part_name)
    check_writable(path.parent)
    check_replaceable([path], is_part)
    for other_path in set(path.parent.glob("*.parquet")) - {path}:
        _check_same_source(other_path, read_metadata(other_path)[0], source)
    store = OutputStore(source, include_text=include_text, is_recording=True)
    try:
        yield create_recorded_model(store, model)  # type: ignore[misc]  # it has the protocols of `model`
    finally:
        store.is_recording = False
    if (final_source := _describe_source(model, name, dtype)) != source:
        raise BiasLabError(
            f"The model's weights or dtype changed during the recording, to {final_source}; {path} was not "
            "written. After a float16 overflow, pass dtype='float32' to load_model."
        )
    write_part(path, source, store.outputs, store.sample)


def _load_live_model(name: str, revision: str | None, sources: list[SourceModel]) -> LanguageModel:
    quantize = None
    if len(sources) == 1:  # a server's revision is an arbitrary tag, which the Hub may not have
        origin = sources[0].origin
        revision, quantize = None if "served_by" in origin else origin["revision"], origin.get("quantize")
    dtype = get_environment_setting("DTYPE") or "auto"
    return load_model(name, revision=revision, dtype=dtype, quantize=quantize)


def _describe_source(model: LanguageModel, name: str | None, dtype: str | None) -> SourceModel:
    if model.kind == "masked" or get_router(model):
        raise UnsupportedError(f"A masked or routed model can't be recorded, and the model is {model!r}.")
    origin = dict(model.origin)
    if dtype and origin["dtype"] not in (None, dtype):
        raise BiasLabError(f"dtype is {dtype!r}, but {model.name} runs in {origin['dtype']}; omit dtype.")
    origin["dtype"] = origin["dtype"] or dtype
    if server := origin.pop("server", None):  # its URL and file paths are private, and vary between runs
        software = "llama.cpp" if "meta" in server["listed"] else "an OpenAI-compatible server"
        origin |= {"served_by": software, "extra_body": server["extra_body"]}
    checkpoint_digest = require_weights(model, "").checkpoint_digest if model.capabilities.weights else None
    return SourceModel(
        name or model.name,
        origin,
        model.capabilities._asdict(),
        model.kind,
        model.unedited.has_chat_template,
        checkpoint_digest,
    )


def _check_same_source(path: Path, source: SourceModel, expected: SourceModel) -> None:
    if fields := [name for name, value in vars(source).items() if value != getattr(expected, name)]:
        raise BiasLabError(
            f"{path} was recorded from a model with another {fields[0]}: {getattr(source, fields[0])!r} "
            f"instead of {getattr(expected, fields[0])!r}. Delete the file, or use another directory."
        )
