"""Decides which models a server has: the main one, and beside it a voice with its aligner."""

import dataclasses
from dataclasses import dataclass, field

from graph.config import Config
from stages.contract import Model
from stages.errors import BadSetup
from stages.families import DEMO_NAME, VOICE_NAME, open_default_aligner, open_model


@dataclass(frozen=True)
class Lineup:
    models: dict[str, Model]  # by served name; the main one first
    missing: dict[str, str] = field(default_factory=dict)  # why a task of `Model`, such as speech, is not served


def open_lineup(config: Config) -> Lineup:
    """A default that cannot be fetched is left out. What the operator named must be there."""
    dummy = config.load_format == "dummy"
    main = open_model(config.model, dummy=dummy)
    if main.align:
        raise BadSetup(f"model: {config.model!r} is an aligner; name it in aligner=, beside a speech model")
    models, missing = {config.served_model_name or config.model or DEMO_NAME: main}, {}

    if config.speech_model not in (None, "none"):
        if main.speech or config.speech_model in models:
            raise BadSetup("speech_model: model= is a speech model already, or is served under this name")
        models[str(config.speech_model)] = _open("speech_model", str(config.speech_model), "speech", dummy)
    elif config.model is None and config.speech_model is None:
        try:
            models.setdefault(VOICE_NAME, open_model(VOICE_NAME))
        except BadSetup as error:
            missing["speech"] = f"the default voice could not be fetched ({error}); restart online, or set speech_model"

    name = next((name for name, model in models.items() if model.speech), None)
    if name is None:
        missing.setdefault("speech", "this server has no speech model; start it with speech_model=")
        if config.aligner not in (None, "none"):
            raise BadSetup(f"aligner: {missing['speech']}")
    elif config.aligner == "none":
        missing["align"] = "this server was started with aligner=none"
    elif config.aligner is not None:
        models[name] = _joined(models[name], _open("aligner", config.aligner, "align", dummy))
    else:
        try:
            models[name] = _joined(models[name], open_default_aligner(models[name]))
        except BadSetup as error:
            missing["align"] = f"the default aligner could not be fetched ({error}); restart online, or set aligner"
    return Lineup(models, missing)


def _open(key: str, name: str, task: str, dummy: bool) -> Model:
    try:
        model = open_model(name, dummy=dummy)
    except BadSetup as error:
        raise BadSetup(f"{key}: {str(error).removeprefix('model: ')}") from None
    if getattr(model, task) is None:
        raise BadSetup(f"{key}: {name!r} is another kind of model")
    return model


def _joined(voice: Model, aligner: Model) -> Model:
    stages = (dataclasses.replace(spec, checkpoint=aligner.checkpoint) for spec in aligner.stages)
    return dataclasses.replace(voice, stages=(*voice.stages, *stages), align=aligner.align)
