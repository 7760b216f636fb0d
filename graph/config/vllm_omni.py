"""Turns a config file of vLLM-Omni's, of the legacy kind or the deploy kind, into our keys."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from graph.config.devices import count_gpus
from graph.config.files import merged, read
from graph.config.schema import Config, Settings, StageConfig
from stages.cache_config import CacheConfig
from stages.errors import BadRequest, BadSetup
from stages.families import open_model
from stages.vllm_omni import OPTION_NAMES, PROCESSORS, SAMPLING_BLOCKS, Role, counterpart

NESTS = ("runtime", "engine_args", "engine_extras", "parallel_config")  # whose keys win over those beside them
RENAMED = {"max_batch_size": "max_num_seqs", "data_parallel_size": "num_replicas"}
RANKS = ("ulysses_degree", "cfg_parallel_size", "sequence_parallel_size")
NOT_IMPLEMENTED = ("tensor_parallel_size", "pipeline_parallel_size", "ring_degree", "vae_patch_parallel_size")
SWITCHES_NOT_IMPLEMENTED = ("use_hsdp", "enable_expert_parallel")
FUNCTIONS = (
    *("custom_process_input_func", "custom_process_next_stage_input_func"),
    *("prompt_expand_func", "cfg_kv_collect_func"),
)
FOR_EVERY_STAGE = ("quantization", "data_parallel_size", "parallel_config", *NOT_IMPLEMENTED)
REASONS = {
    "stages are compiled here; the argument enforce_eager=true turns that off": (
        *("enforce_eager", "compilation_config", "max_cudagraph_capture_size"),
        *("diffusion_compile_granularity", "diffusion_compile_dynamic"),
    ),
    "the model's own graph decides": (
        *("stage_type", "model_stage", "model_type", "final_output", "final_output_type", "is_comprehension"),
        *("requires_multimodal_data", "engine_output_type", "model_subdir", "tokenizer_subdir", "hf_config_name"),
        *("omni_kv_config", "modes", "stop_token_ids", "detokenize", "async_chunk"),
    ),
    "Ray runs the stages and moves their data": (
        *("process", "worker_cls", "worker_type", "scheduler_cls", "distributed_executor_backend", "model_runner"),
        *("connectors", "input_connectors", "output_connectors", "enabled", "defaults", "num_gpus"),
    ),
    "memory is not reserved; kv_cache_tokens sizes the cache": ("gpu_memory_utilization", "max_model_len"),
    "bfloat16 on a GPU, float32 on a CPU": ("dtype",),
    "a checkpoint's code is never run": ("trust_remote_code",),
    "chunks grow to a fixed length, and carry all their context": ("codec_chunk_frames", "codec_left_context_frames"),
    "upload voices to /v1/audio/voices": ("custom_voice_dir",),
    "the model's own limits apply": ("tts_args", "tts_max_instructions_length", "max_generated_image_size"),
}
WHY = {key: reason for reason, keys in REASONS.items() for key in keys}


def translate(path: Path, content: dict[str, Any], args: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Our keys, and the lines for the log. It opens the model, since these files do not hold its graph."""
    translation = _Translation(_with_bases(path, content), args)
    lines = [f"{path.name} is a vLLM-Omni config. Mapped: {'; '.join(translation.mapped) or 'nothing'}"]
    lines += [f"Ignored ({why}): {', '.join(keys)}" for why, keys in translation.ignored.items()]
    return translation.values, lines + translation.notices


def _typed(kind: Any, value: Any, key: str) -> Any:
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadSetup(f"{key}: {first['msg']}, got {first['input']!r:.80}") from None


def _block(value: Any, key: str) -> dict[str, Any]:
    return {name: item for name, item in _typed(dict[str, Any], value or {}, key).items() if item is not None}


def _by_id(content: dict[str, Any]) -> dict[str, Any]:
    """With the stages by id, so that files can be merged."""
    key, stages = "stage_args" if "stage_args" in content else "stages", dict[int, Any]()
    for stage in _typed(list[dict[str, Any]], content.get(key) or [], key):
        if (number := _typed(int, stage.pop("stage_id", None), f"{key}.stage_id")) in stages:
            raise BadSetup(f"{key}.stage_id: {number} is given twice")
        stages[number] = stage
    return {name: value for name, value in content.items() if name != key} | {"stages": stages}


def _with_bases(path: Path, content: dict[str, Any], seen: tuple[Path, ...] = ()) -> dict[str, Any]:
    content = _by_id(content)
    if (name := content.pop("base_config", None)) is None:
        return content
    base = (path.parent / _typed(Path, name, "base_config")).resolve()
    if base in seen:
        raise BadSetup(f"base_config: {base} is its own base")
    return dict(merged(_with_bases(base, read(base, "base_config"), (*seen, base)), content))


def _flat(block: dict[str, Any], where: str) -> Iterator[tuple[str, tuple[str, Any]]]:
    """Each key, with its full name and its value."""
    block = _block(block, where.rstrip("."))
    yield from ((name, (where + name, value)) for name, value in block.items() if name not in NESTS)
    for nest in filter(block.get, NESTS):
        yield from _flat(block[nest], f"{where}{nest}.")


class _Translation:
    def __init__(self, content: dict[str, Any], args: Mapping[str, Any]) -> None:
        self.args, self.values, self.ignored = args, dict[str, Any](), dict[str, list[str]]()
        self.mapped, self.notices, self.devices = list[str](), list[str](), dict[int, set[str]]()
        stated = args.get("num_gpus", content.get("num_gpus"))
        gpus = count_gpus() if stated is None else _typed(int, stated, "num_gpus")
        platforms = _block(content.pop("platforms", None), "platforms")
        platform = "cuda" if gpus else "cpu"
        content = merged(content, _by_id(_block(platforms.pop(platform, None), f"platforms.{platform}")))
        for name in platforms:
            self.ignore(f"platforms.{name}", "another platform")

        self.stages = {n: dict(_flat(stage, f"stages[{n}].")) for n, stage in sorted(content.pop("stages").items())}
        general = dict(_flat({key: content.pop(key) for key in FOR_EVERY_STAGE if key in content}, ""))
        native = {key: content.pop(key) for key in content.keys() & Config.model_fields.keys()}
        self.open(native | dict(args), content.pop("pipeline", None))
        for number in range(len(self.roles)):
            if number in self.stages or not self.roles[number].checkpoint_key:
                self.stage(number, general | self.stages.get(number, {}))
        for name, (key, value) in _flat(content, ""):
            self.top_level(name, key, value)
        if self.devices and (winners := {"num_gpus", "devices", "models"} & {*args, *native}):
            self.ignore("devices", f"{min(winners)} is given")
        elif self.devices:
            self.place(gpus)
        self.values = merged(self.values, native)

    def open(self, given: Mapping[str, Any], pipeline: Any) -> None:
        formats = [stage["load_format"][1] for stage in self.stages.values() if "load_format" in stage]
        dummy = given["load_format"] == "dummy" if "load_format" in given else "dummy" in formats
        pinned = next((stage["revision"][1] for stage in self.stages.values() if "revision" in stage), None)
        model = _typed(str | None, given.get("model"), "model")
        revision = _typed(str | None, given.get("revision", pinned), "revision")
        self.model = open_model(model, dummy=dummy, revision=revision)
        if (theirs := counterpart(self.model)) is None:
            raise BadSetup("config: this is a vLLM-Omni file, and those are not read for this kind of model")
        self.theirs, self.family = theirs, theirs.family.NAME
        if pipeline is not None and _typed(str, pipeline, "pipeline") not in theirs.pipelines:
            raise self.mismatch("pipeline", pipeline)
        kinds = [stage.get("stage_type", ("", ""))[1] for stage in self.stages.values()]
        layouts = [roles for roles in theirs.pipelines.values() if kinds == ["diffusion"] and len(roles) == 1]
        self.roles = theirs.pipelines[pipeline] if pipeline else [*layouts, *theirs.pipelines.values()][0]
        self.imply("pipeline", pipeline)
        for number in self.stages.keys() - range(len(self.roles)):
            raise BadSetup(f"stages[{number}].stage_id: {self.family} has stages 0 to {len(self.roles) - 1} only")
        if len(self.roles) > 1 and self.roles[0].stages == self.roles[1].stages:
            name = self.roles[0].stages[0]
            self.notices.append(f"Stages 0 and 1 are folded into one, {name}, which has the settings of both.")

    def mismatch(self, key: str, value: Any) -> BadSetup:
        return BadSetup(f"{key}: {value!r:.200} is no part of {self.family}; model= must be the model of this file")

    def put(self, key: str, target: str, value: Any) -> None:
        """An argument wins, though it is a general key and the file's is a stage's or a task's."""
        if target.startswith("stages.") and target.rpartition(".")[2] in self.args.keys() & Settings.model_fields:
            return self.ignore(key, "an argument wins")
        self.mapped.append(f"{key} -> {target}" + f"={value}" * (not isinstance(value, dict)))
        for part in reversed(target.split(".")):
            value = {part: value}
        self.values = merged(self.values, value)

    def ignore(self, key: str, why: str | None = None) -> None:
        keys = self.ignored.setdefault(why or WHY.get(key.rpartition(".")[2], "no such setting here"), [])
        keys += [key] * (key not in keys)

    def imply(self, key: str, name: str | None) -> None:
        for option, value in self.theirs.implied.get(name or "", {}).items():
            self.put(key, f"defaults.images.extra_params.{option}", value)

    def stage(self, number: int, keys: dict[str, tuple[str, Any]]) -> None:
        role = self.roles[number]
        for name, (key, value) in keys.items():
            name = RENAMED.get(name, name)
            if name in NOT_IMPLEMENTED or name in SWITCHES_NOT_IMPLEMENTED:
                if _typed(int, value, key) > 1 if name in NOT_IMPLEMENTED else _typed(bool, value, key):
                    raise BadSetup(f"{key}: is not implemented, got {value}; remove it, or use num_replicas")
                self.ignore(key, "asks for nothing")
            elif name == "lora_path":
                raise BadSetup(f"{key}: register the LoRA under loras, and name it in each request")
            elif name in FUNCTIONS:
                if value not in [PROCESSORS + function for function in self.theirs.functions]:
                    raise BadSetup(f"{key}: {value!r:.200} is not a function of {self.family}'s, and none is imported")
                self.mapped.append(f"{key} -> {self.family}'s own flow")
                self.imply(key, value)
            elif name in ("model_arch", "model_class_name"):
                if self.theirs.architecture not in str(value):
                    raise self.mismatch(key, value)
            elif name in ("engine_input_source", "input_sources"):
                for source in _typed(list[int], value, key):
                    self.edge(key, source, number)
            elif name == "devices":
                self.devices[number] = {each.strip() for each in str(value).strip("[]").replace("'", "").split(",")}
            elif name in SAMPLING_BLOCKS:
                for inner, item in _block(value, key).items():
                    self.default(role, f"{key}.{inner}", SAMPLING_BLOCKS[name] + inner, item)
            elif name == "flow_shift":
                self.default(role, key, name, value)
            elif name == "model" and role.checkpoint_key:
                self.put(key, role.checkpoint_key, value)
            elif name == "revision":
                self.put(key, f"{role.checkpoint_key}_revision" if role.checkpoint_key else name, value)
            elif (name, value) == ("load_format", "dummy"):
                self.put(key, name, value)
            elif name in (*Settings.model_fields, *RANKS, "num_replicas", "env") and name != "enforce_eager":
                self.setting(role, key, name, value)
            else:
                self.ignore(key)

    def setting(self, role: Role, key: str, name: str, value: Any) -> None:
        if name in (*RANKS, "num_replicas") and _typed(int, value, key) == 1:
            return self.ignore(key, "asks for nothing")
        name = name.replace("sequence_parallel_size", "ulysses_degree")  # a ring is refused, so they are the same
        if name == "cache_config":
            value = _block(value, key)
            for unknown in sorted(value.keys() - CacheConfig.model_fields.keys()):
                self.ignore(f"{key}.{unknown}")
            value = {inner: item for inner, item in value.items() if inner in CacheConfig.model_fields}
        if name == "max_num_seqs":
            if (value := _typed(int, value, key)) in (1, role.one_request):
                return self.ignore(key, "it would stop batching; the argument max_num_seqs= sets a limit")
            value = min(value, 512)
        specs = {spec.name: spec.settings for spec in self.model.stages} | dict.fromkeys(["aligner"], ())
        ours = [each for each in (*role.stages, *role.helpers * (name != "num_replicas")) if each in specs]
        targets = [each for each in ours if name in (*specs[each], "num_replicas", "env", "step_timeout_s")]
        if not targets and name in RANKS:
            raise BadSetup(f"{key}: this stage of {self.family} runs on one GPU; remove it, or use num_replicas")
        if not targets:
            return self.ignore(key, "this stage has no such setting")
        checked = _checked(StageConfig, key, name, value)
        for target in targets:
            self.put(key, f"stages.{target}.{name}", value if name == "cache_config" else checked)

    def default(self, role: Role, key: str, name: str, value: Any) -> None:
        if name in ("extra_args", "extra_params"):
            for inner, item in _block(value, key).items():
                self.default(role, f"{key}.{inner}", inner, item)
            return None
        name = OPTION_NAMES.get(name, name)
        tasks = {
            kind: task for kind, task in self.model.tasks.items() if kind in role.tasks and name in task.default_names()
        }
        if not tasks:
            return self.ignore(key, "it follows from each request" if name in role.derived else None)
        for kind, task in tasks.items():
            try:
                self.put(key, f"defaults.{kind}.{name}", task.fields.checked_part({name: value})[name])
            except BadRequest as error:
                raise BadSetup(f"{key}: {error.cause}") from None

    def edge(self, key: str, source: int, target: int) -> None:
        if not 0 <= source < target < len(self.roles):
            raise BadSetup(f"{key}: {self.family} has no edge from stage {source} to stage {target}")

    def top_level(self, name: str, key: str, value: Any) -> None:
        if name == "edges":
            for edge in _typed(list[dict[str, Any]], value, key):
                self.edge(key, *(_typed(int, edge.get(end), f"{key}.{end}") for end in ("from", "to")))
            self.mapped.append(f"{key} -> {self.family}'s own flow")
        elif name == "forced_aligner":
            for inner, item in _block(value, key).items():
                self.put(f"{key}.model", "aligner", item) if inner == "model" else self.ignore(f"{key}.{inner}")
        else:
            self.ignore(key)
        for connector, block in _block(value, key).items() if name == "connectors" and isinstance(value, dict) else ():
            extra = _block(_block(block, f"{key}.{connector}").get("extra"), f"{key}.{connector}.extra")
            for inner in (inner for inner in extra if "codec_" in inner and inner.endswith("_frames")):
                self.default(self.roles[0], f"{key}.{connector}.extra.{inner}", inner, extra[inner])

    def place(self, gpus: int) -> None:
        """The stages are placed on the GPUs that the file names, but not each on its own of those."""
        named = sorted(set().union(*self.devices.values()))
        if self.devices.keys() != self.stages.keys():
            return self.ignore("devices", "a stage names none, so all GPUs are used")
        if all(name.isdecimal() and int(name) < gpus for name in named):
            return self.put("devices", "devices", [int(name) for name in named])
        used = min(len(named), gpus)
        self.notices.append(
            f"devices: the file names GPU {', '.join(named)} and this machine has {gpus}, counted from 0, "
            f"so the stages are placed on {f'{used} of them' if used else 'the CPU'}."
        )
        if used:
            self.put("devices", "num_gpus", used)


def _checked(kind: Any, key: str, name: str, value: Any) -> Any:
    """The value as our key `name` takes it. An error has the file's own name for it."""
    try:
        return getattr(kind.model_validate({name: value}), name)
    except ValidationError as error:
        first = error.errors()[0]
        inner = "".join(f".{part}" for part in first["loc"][1:])
        raise BadSetup(f"{key}{inner}: {first['msg']}, got {first['input']!r:.80}") from None
