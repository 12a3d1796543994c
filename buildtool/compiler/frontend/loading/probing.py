"""Infers a recipe's `model`, `dims` and `inputs` for a model that has no recipe yet."""

from __future__ import annotations

import copy
import importlib.util
import inspect
import itertools
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from buildtool.compiler.frontend.blame import blamed_on_model, summary
from buildtool.compiler.frontend.loading import hub
from buildtool.compiler.frontend.loading.adapters import Adapter
from buildtool.compiler.frontend.loading.image_sides import MOST_TRIED_PARAMETERS, with_dynamic_sides
from buildtool.compiler.frontend.loading.locations import ADAPTER_CONFIG, CHECKPOINTS, MODULES, timm_folder
from buildtool.compiler.frontend.loading.sentence_models import modules_of
from buildtool.compiler.frontend.loading.user_code import ImportRecorder
from buildtool.compiler.frontend.request import GenerateRequest, ModelSource, SourceKind
from buildtool.errors import CompileError, Error

Fields = dict[str, Any]

_LONGEST_TEXT = 512
_MOST_TRIALS = 64
_DIMS = {
    "batch": {"max": 8, "tune": [1]},
    "seq": {"max": 128, "tune": [64]},
    "samples": {"min": 1600, "max": 160000, "multiple_of": 320, "tune": [16000]},
}
_ADAPTER_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_LAST_LAYER = re.compile(r"(classifier|score|classifier\.out_proj)\.weight")
_ASK_FOR_INPUTS = "describe each with --input, such as --input 'x=float32[batch,16]'"


def describe_timm(name: str, inputs: Fields) -> Fields:
    timm = hub.require_extra("timm")
    hub.require_timm_model(name)
    with blamed_on_model(f"cannot read timm's config of {name}"):
        if ":" in name:
            with torch.device("meta"):
                config = timm.create_model(name).pretrained_cfg
        else:
            config = timm.models.get_pretrained_cfg(name).to_dict()
    folder = timm_folder(name)
    has_weights = _has_checkpoint(Path(folder), "timm") if folder else config.get("hf_hub_id")
    model = {"timm": name} | ({} if has_weights else {"weights": "random"})
    fields = _recipe(model, inputs or {"x": _floats("batch", *config["input_size"])})
    untrained = partial(timm.create_model, name if ":" not in name else config["architecture"], pretrained=False)
    return (fields if inputs else with_dynamic_sides(fields, untrained)) | {"outputs": ["logits"]}


def _has_checkpoint(folder: Path, kind: SourceKind) -> bool:
    return any(file.suffix in CHECKPOINTS[kind] for file in folder.iterdir())


def describe_hub_model(place: str, subfolder: str, inputs: Fields, warn: Callable[[str], None]) -> Fields:
    """A transformers model, a sentence-transformers one or a peft adapter, in a folder or on the hub."""
    source = ModelSource("sentence_transformers", place, Path(), Path(place) if Path(place).is_dir() else None)

    def has(name: str) -> bool:
        return (source.path / name).is_file() if source.path else bool(hub.file_if_any(source, place, name, None))

    if not subfolder and not has("config.json") and has(ADAPTER_CONFIG):
        return _describe_adapter(source.path or place, inputs, warn)
    with blamed_on_model(f"cannot read the {MODULES} of {place}"):
        modules = [] if subfolder else modules_of(source, None)
        has_pooling = any(module["type"].endswith(".Pooling") for module in modules)
    if has_pooling and not importlib.util.find_spec("sentence_transformers"):
        warn("the recipe has no sentence_embedding; for that, run `pip install sentence-transformers` and init again")
    elif has_pooling:
        fields = _describe_transformers(place, modules[0]["path"], inputs, warn, "AutoModel")
        return _for_many_texts(fields) | {"model": {"sentence_transformers": place}}
    return _describe_transformers(place, subfolder, inputs, warn)


def _describe_adapter(place: Path | str, inputs: Fields, warn: Callable[[str], None]) -> Fields:
    with blamed_on_model(f"cannot read the adapter {place}"):
        adapter = Adapter(place, None, {})
    base, task = adapter.config.base_model_name_or_path, adapter.config.task_type
    if not base:
        raise Error(f"{place} does not name its model; run init on that, and add model.adapter to its recipe")
    saved_by = (adapter.config.auto_mapping or {}).get("base_model_class")
    class_name = _ADAPTER_CLASSES.get(getattr(task, "value", task), saved_by)
    if class_name in (None, "AutoModel"):
        fields = describe_hub_model(base, "", inputs, warn)
        fields["model"] |= {"class": class_name} if class_name and "class" in fields["model"] else {}
    else:
        fields = _describe_transformers(base, "", inputs, warn, class_name)
    fields["model"]["adapter"] = str(place)
    heads = [value for name, value in adapter.tensors.items() if _LAST_LAYER.fullmatch(name)]
    return fields | {"model": fields["model"] | ({"args": {"num_labels": len(heads[0])}} if heads else {})}


def _for_many_texts(fields: Fields) -> Fields:
    """Short texts are served in batches."""
    dims = fields.get("dims", {})
    return fields | ({"dims": dims | {"batch": {"max": 32, "tune": [1, 8]}}} if "batch" in dims else {})


def _describe_transformers(
    place: str, subfolder: str, inputs: Fields, warn: Callable[[str], None], class_name: str | None = None
) -> Fields:
    transformers = hub.require_extra("transformers")
    is_folder = Path(place).is_dir()
    if is_folder and not Path(place, subfolder, "config.json").is_file():
        inner = sorted(file.parent.relative_to(place).as_posix() for file in Path(place).glob("*/config.json"))
        hint = f"; choose one of {', '.join(inner)} with --subfolder" if inner else ""
        raise Error(f"there is no file {Path(place, subfolder, 'config.json')}{hint}")
    commit = None if is_folder else hub.resolve_commit(ModelSource("huggingface", place, Path(), subfolder=subfolder))
    with blamed_on_model(f"cannot read the config of {place}"):
        access = {"revision": commit, "subfolder": subfolder, "trust_remote_code": False}
        config = transformers.AutoConfig.from_pretrained(place, **access)
        # The class that saved the checkpoint is the one for its task.
        known = (name for name in (class_name, *(config.architectures or ())) if name and hasattr(transformers, name))
        kind = getattr(transformers, saved_by := next(known, "AutoModel"))
        kind = kind._model_mapping[type(config)] if hasattr(kind, "_model_mapping") else kind
    model = {"huggingface": place, **({"subfolder": subfolder} if subfolder else {}), "class": saved_by}
    if is_folder and not _has_checkpoint(Path(place, subfolder), "huggingface"):
        model["weights"] = "random"
    limits = (getattr(config, key, None) for key in ("max_position_embeddings", "max_target_positions"))
    positions = next(filter(None, limits), _LONGEST_TEXT)
    # Some text models reserve the first two positions.
    longest = min(_LONGEST_TEXT, positions - 2 if positions % 8 == 2 else positions)
    text = {"max": longest, "tune": [min(128, longest)]}
    fields = _recipe(model, inputs or _transformers_inputs(kind, config), {"seq": text, "target_seq": text})
    fields = fields if inputs else with_dynamic_sides(fields, partial(_untrained, kind, config))
    fields = _for_many_texts(fields) if kind.__name__.endswith("ForSequenceClassification") else fields
    return fields | ({"generate": {}} if _generates(kind, config, warn) else {})


def _untrained(kind: Any, config: Any) -> torch.nn.Module:
    config = copy.deepcopy(config)
    config.use_cache = False
    return kind._from_config(config, dtype=torch.float32)


def _generates(kind: Any, config: Any, warn: Callable[[str], None]) -> bool:
    """A small model is tried, with random weights. A large one is left to the build."""
    from buildtool.compiler.frontend.generation.fitting import Fitting  # needs transformers

    transformers = hub.require_extra("transformers")
    if kind is not getattr(transformers, hub.generating_class(config))._model_mapping.get(type(config), None):
        return False
    with blamed_on_model(f"cannot create {kind.__name__}"), torch.random.fork_rng([]):
        with torch.device("meta"):
            if kind._from_config(config).num_parameters() > MOST_TRIED_PARAMETERS:
                return True
        torch.manual_seed(0)
        model = kind._from_config(config, dtype=torch.float32).eval()
    try:
        Fitting(model, GenerateRequest())
    except CompileError as refusal:
        warn(f"the recipe has only forward(), and leaves out {refusal}")
        return False
    return True


def _transformers_inputs(kind: Any, config: Any) -> Fields:
    parameters = inspect.signature(kind.forward).parameters
    inputs: Fields = {}
    if "input_ids" in parameters:
        inputs["input_ids"] = _integers(config.get_text_config().vocab_size, "batch", "seq")
        if "attention_mask" in parameters:
            inputs["attention_mask"] = _integers(2, "batch", "seq")
        # Without these, a model of pairs of texts would take both for the first.
        if "token_type_ids" in parameters and getattr(config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = _integers(config.type_vocab_size, "batch", "seq")
    if "pixel_values" in parameters:
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
        size = getattr(vision, "image_size", 224)
        sides = size if isinstance(size, list | tuple) else (size, size)
        inputs["pixel_values"] = _floats("batch", getattr(vision, "num_channels", 3), *sides)
    if "input_features" in parameters and hasattr(config, "num_mel_bins"):
        inputs["input_features"] = _floats("batch", config.num_mel_bins, 2 * config.max_source_positions)
    if "input_values" in parameters:
        inputs["input_values"] = _floats("batch", "samples")
    if not inputs:
        raise Error(f"cannot tell the inputs of {kind.__name__}; {_ASK_FOR_INPUTS}")
    if "decoder_input_ids" in parameters:
        vocabulary = config.get_text_config(decoder=True).vocab_size
        inputs["decoder_input_ids"] = _integers(vocabulary, "batch", "target_seq")
    return inputs


def describe_python(file: Path, factory: str, inputs: Fields) -> Fields:
    with blamed_on_model(f"cannot load {file}"), ImportRecorder() as recorder:
        module = recorder.import_file(file.absolute())
        factory = factory or _only_factory(module, file)
        if not hasattr(module, factory):
            raise Error(f"{file} does not define '{factory}'")
        if not inputs:
            if required := _required(getattr(module, factory)):
                raise Error(f"{factory} needs {', '.join(required)}; name a function that takes no arguments instead")
            inputs = _working_inputs(model := getattr(module, factory)().eval())
            return with_dynamic_sides(_recipe({"python": f"{file}:{factory}"}, inputs), lambda: model)
    return _recipe({"python": f"{file}:{factory}"}, inputs)


def _only_factory(module: Any, file: Path) -> str:
    """The last module class that needs no arguments, since a file defines its parts before the whole."""
    own = {name: item for name, item in vars(module).items() if getattr(item, "__module__", None) == module.__name__}
    classes = [name for name, item in own.items() if inspect.isclass(item) and issubclass(item, torch.nn.Module)]
    functions = [name for name, item in own.items() if inspect.isfunction(item) and not _required(item)]
    makers = [name for name in functions if any(word in name for word in ("model", "make", "build", "create"))]
    if classes and not _required(own[classes[-1]]):
        return classes[-1]
    if len(makers) == 1:
        return makers[0]
    raise Error(f"cannot tell which model in {file} to build; name a class or function without arguments: {file}:NAME")


def _required(function: Any) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


@torch.no_grad()
def _working_inputs(model: torch.nn.Module) -> Fields:
    """The first guess with which the model runs."""
    names = _required(model.forward)
    guesses = list({str(guess): guess for guess in _guesses(model)}.values())
    failure = ""
    for choice in itertools.islice(itertools.product(guesses, repeat=len(names)), _MOST_TRIALS if names else 0):
        try:
            for sizes in ({"batch": 2, "seq": _DIMS["seq"]["max"]}, {"batch": 3, "seq": 5}):
                shapes = [[sizes.get(extent, extent) for extent in spec["shape"]] for spec in choice]
                model(*(torch.ones(s, dtype=getattr(torch, c["dtype"])) for s, c in zip(shapes, choice, strict=True)))
        except Exception as error:
            failure = failure or f"\nThe first guess failed with {summary(error)}"
        else:
            return {name: dict(spec) for name, spec in zip(names, choice, strict=True)}
    raise Error(f"cannot tell the inputs of {type(model).__name__}; {_ASK_FOR_INPUTS}{failure}")


def _guesses(model: torch.nn.Module) -> Iterator[Fields]:
    """Inputs that suit the model's first few layers."""
    layers = [layer for layer in model.modules() if next(layer.parameters(recurse=False), None) is not None]
    for layer in layers[:4]:
        if isinstance(layer, torch.nn.Embedding):
            yield _integers(layer.num_embeddings, "batch", "seq")
        elif isinstance(layer, torch.nn.Conv2d):
            yield from (_floats("batch", layer.in_channels, side, side) for side in (224, 32, 28, 64, 128, 256, 16, 8))
        elif isinstance(layer, torch.nn.Conv1d):
            yield _floats("batch", layer.in_channels, 128)
        for attribute in ("in_features", "embed_dim", "input_size"):
            if isinstance(width := getattr(layer, attribute, None), int):
                yield from (_floats("batch", width), _floats("batch", "seq", width), _floats("batch", 16, width))
    yield _floats("batch", 16)


def _floats(*shape: int | str) -> Fields:
    return {"dtype": "float32", "shape": list(shape)}


def _integers(count: int, *shape: int | str) -> Fields:
    return {"dtype": "int64", "shape": list(shape), "range": [0, count - 1]}


def _recipe(model: Fields, inputs: Fields, dims: Fields | None = None) -> Fields:
    known = _DIMS | (dims or {})
    names = dict.fromkeys(extent for spec in inputs.values() for extent in spec["shape"] if isinstance(extent, str))
    used = {name: known.get(name, _DIMS["seq"]) for name in names}
    return {"model": model, **({"dims": used} if used else {}), "inputs": inputs}
