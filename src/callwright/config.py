"""Settings from the command line or callwright.toml, and the models that they describe."""

import difflib
import os
import re
import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta, Struct, field, structs

from callwright.backends.protocol import Backend
from callwright.backends.wrappers.strict_tools import StrictToolsBackend
from callwright.conversation import SamplingParams
from callwright.errors import SetupError
from callwright.files import expand_user_path, read_file, read_template
from callwright.http_client.urls import parse_api_url, parse_host
from callwright.limits import DEFAULT_LIMITS, MIB, Count, Limits, Seconds
from callwright.model import Model
from callwright.retries.model import RetryingModel

if TYPE_CHECKING:
    from callwright.engines.protocol import Engine

API_KEY_VARIABLE = "CALLWRIGHT_API_KEY"
PREVIOUS_API_KEY_VARIABLE = "CALLWRIGHT_PREVIOUS_API_KEY"
UPSTREAM_KEY_VARIABLE = "CALLWRIGHT_UPSTREAM_KEY"

MAX_RETRIES = 10

UpstreamApi = Literal["chat", "responses", "messages"]


class _Table(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A table of callwright.toml."""


class BackendSettings(_Table, frozen=True, kw_only=True):
    """A `[models.NAME]` table. `parse_model_settings` selects the subclass."""

    model: str | None = None
    retries: Annotated[int, Meta(ge=0, le=MAX_RETRIES)] | None = None  # See `retry_count`.
    fallback: str | None = None  # The name of another model's table.
    strict_tools: bool = False
    deliver_violations: bool = False

    def __post_init__(self) -> None:
        if self.deliver_violations and self.retries:
            raise ValueError("`deliver_violations` conflicts with `retries`, which rejects them")

    @property
    def retry_count(self) -> int:
        """`retries`, or its default: 0 on a hosted API, where a retry costs money, and else 1."""
        if self.retries is not None:
            return self.retries
        return int(isinstance(self, SelfHostedSettings) and not self.deliver_violations)


class SelfHostedSettings(BackendSettings, frozen=True, kw_only=True):
    """The settings of a model for which callwright renders the prompt and builds the grammar."""

    format: str | None = None
    template: str | None = None  # The path of a chat template.
    context: Count | None = None
    constrain_auto: bool = True
    mask_bounds: bool = False  # Masking upper bounds and ranges can truncate a value.


class EmbeddedSettings(SelfHostedSettings, frozen=True, kw_only=True):
    """A model that runs in this process."""

    threads: Count | None = None
    quantization: str | None = None
    parallel: Count | None = None
    gpu_layers: Annotated[int, Meta(ge=0)] | None = None


class EngineSettings(SelfHostedSettings, frozen=True, kw_only=True):
    """A model on vLLM, SGLang or llama-server."""

    engine: str
    # The environment variable that contains the engine's key.
    key_env: str | None = UPSTREAM_KEY_VARIABLE
    tokenizer: str | None = None  # A directory or a hub repository.

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_key_variable(self.key_env)
        _check_url("engine", self.engine)


class UpstreamSettings(BackendSettings, frozen=True, kw_only=True):
    """A model behind a hosted API."""

    upstream: str
    upstream_api: UpstreamApi | None = None
    upstream_basic: bool | None = None  # With None, the back end detects it.
    # The environment variable that contains the upstream's key.
    key_env: str | None = UPSTREAM_KEY_VARIABLE
    reject_bad_calls: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_key_variable(self.key_env)
        _check_url("upstream", self.upstream)
        if self.deliver_violations and self.reject_bad_calls:
            raise ValueError("`deliver_violations` conflicts with `reject_bad_calls`")
        if self.upstream_basic is not None and self.api != "chat":
            raise ValueError("`upstream_basic` applies only to a Chat Completions upstream")

    @property
    def api(self) -> str:
        """The upstream's dialect: `upstream_api`, or else the one that the URL's path names."""
        _, url_api = parse_api_url(self.upstream)
        return self.upstream_api or url_api or "chat"


class ServerSettings(_Table, frozen=True, kw_only=True):
    """The `[server]` table."""

    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8000
    workers: Count = 1
    trace: str | None = None  # The directory for trace files.
    keepalive_seconds: Seconds = 10
    drain_seconds: Seconds = 60


class StoreSettings(_Table, frozen=True, kw_only=True):
    """The `[store]` table."""

    path: str | None = None
    days: Annotated[float, Meta(gt=0)] = 30
    bytes: Annotated[int, Meta(ge=MIB)] = 1024 * MIB
    lock_seconds: Seconds = 5


class Config(_Table, frozen=True, kw_only=True):
    """All of a server's settings. A model from the command line has the name ""."""

    models: dict[str, BackendSettings] = {}
    server: ServerSettings = field(default_factory=ServerSettings)
    store: StoreSettings = field(default_factory=StoreSettings)
    limits: Limits = DEFAULT_LIMITS


_MODEL_DEFAULTS = {"model": None, "engine": None, "upstream": None} | {
    setting.name: setting.default
    for settings_type in (UpstreamSettings, EngineSettings, EmbeddedSettings)
    for setting in structs.fields(settings_type)
    if not setting.required
}
MODEL_KEYS = tuple(_MODEL_DEFAULTS)
_KEYS_BY_TABLE = {
    "server": ServerSettings.__struct_fields__,
    "store": StoreSettings.__struct_fields__,
    "limits": Limits.__struct_fields__,
    "models.NAME": MODEL_KEYS,
}
_MIN_KEY_SIMILARITY = 0.75  # difflib's default of 0.6 matches unrelated words.


def _check_key_variable(variable: str | None) -> None:
    if variable is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", variable):
        # The message omits the value, which is probably the key itself.
        raise ValueError("`key_env` must be the name of an environment variable, in capitals")


def _check_url(key: str, url: str) -> None:
    """The messages omit `url`, which may contain a credential."""
    if not parse_host(url):
        raise ValueError(f"`{key}` must be a URL such as http://localhost:8080/v1")
    if "@" in urlsplit(url).netloc:
        raise ValueError(f"`{key}` takes no password; a key comes from {UPSTREAM_KEY_VARIABLE}")


def load_config(path: Path) -> Config:
    """Read a callwright.toml file, or raise a SetupError that names the invalid key."""
    try:
        tables = tomllib.loads(read_file(path))
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{path} is not valid TOML: {error}.") from None
    model_tables = tables.pop("models", None)
    config = parse_settings(tables, Config, str(path))
    if not model_tables or not isinstance(model_tables, dict):
        raise SetupError(f"{path}: `models` must have at least one table, written [models.NAME].")

    models = {}
    for name, values in model_tables.items():
        settings = parse_model_settings(values, f"{path}, model {name!r}")
        if isinstance(settings, UpstreamSettings) and settings.model is None:
            settings = structs.replace(settings, model=name)
        models[name] = _resolve_model_paths(settings, path.parent)
    _restrict_default_key(models, model_tables)
    for name in models:
        list_fallback_chain(models, name)
    return structs.replace(
        config,
        models=models,
        server=_resolve_path(config.server, "trace", path.parent),
        store=_resolve_path(config.store, "path", path.parent),
    )


def list_fallback_chain(models: dict[str, BackendSettings], name: str) -> list[str]:
    """Return `name` and its fallbacks in order. A cycle or an unknown name is a SetupError."""
    names = [name]
    while (fallback := models[names[-1]].fallback) is not None:
        prefix = f"model {names[-1]!r}: `fallback`"
        if fallback not in models:
            raise SetupError(f"{prefix} must be one of {', '.join(models)}; received {fallback!r}.")
        if fallback in names:
            raise SetupError(f"{prefix} forms a cycle: {' -> '.join([*names, fallback])}.")
        names.append(fallback)
    return names


def _restrict_default_key(models: dict[str, BackendSettings], tables: dict[str, Any]) -> None:
    """With several hosts, `key_env` has no default, so that no host receives another's key."""
    urls = {name: table.get("upstream") or table.get("engine") for name, table in tables.items()}
    hosts = {urlsplit(url).netloc for url in urls.values() if url}
    if len(hosts) <= 1:
        return
    for name, url in urls.items():
        if url and "key_env" not in tables[name]:
            models[name] = structs.replace(models[name], key_env=None)


def _resolve_model_paths(settings: BackendSettings, directory: Path) -> BackendSettings:
    # `model` and `tokenizer` can also be hub names, so they are paths only if the path exists.
    if isinstance(settings, EmbeddedSettings):
        settings = _resolve_path(settings, "model", directory, must_exist=True)
    if isinstance(settings, EngineSettings):
        settings = _resolve_path(settings, "tokenizer", directory, must_exist=True)
    if isinstance(settings, SelfHostedSettings):
        settings = _resolve_path(settings, "template", directory)
    return settings


def _resolve_path[S: Struct](
    settings: S, key: str, directory: Path, *, must_exist: bool = False
) -> S:
    """Return `settings` with the path in `key` resolved against the config file's `directory`."""
    value = getattr(settings, key)
    if value is None:
        return settings
    path = directory / expand_user_path(value)
    if must_exist and not path.exists():
        return settings
    return structs.replace(settings, **{key: str(path)})


def parse_model_settings(values: Any, source: str) -> BackendSettings:
    """Validate one model's `values`. `source` is the prefix of error messages.

    A model with neither `upstream` nor `engine` is embedded.
    """
    if not isinstance(values, dict):
        raise SetupError(f"{source}: Expected a table, got `{type(values).__name__}`.")
    settings_type: type[BackendSettings]
    if values.get("upstream") is not None:
        backend_type, settings_type = "upstream", UpstreamSettings
    elif values.get("engine") is not None:
        backend_type, settings_type = "engine", EngineSettings
    else:
        backend_type, settings_type = "embedded", EmbeddedSettings

    applicable_values = {}
    for key, value in values.items():
        if key in settings_type.__struct_fields__:
            applicable_values[key] = value
        elif key not in MODEL_KEYS:
            raise SetupError(f"{source}: unknown key `{key}`. {_build_model_key_hint(key, value)}")
        elif value != _MODEL_DEFAULTS[key]:
            raise SetupError(f"{source}: `{key}` does not apply to an {backend_type} model.")
    return parse_settings(applicable_values, settings_type, source)


def parse_settings[S: Struct](values: Any, settings_type: type[S], source: str) -> S:
    """Convert `values` to `settings_type`, or raise a SetupError that starts with `source`."""
    try:
        return msgspec.convert(values, settings_type)
    except msgspec.ValidationError as error:
        raise SetupError(f"{source}: {_describe_error(error, settings_type)}") from None


def _describe_error(error: msgspec.ValidationError, settings_type: type[Struct]) -> str:
    """Rewrite msgspec's message in terms of TOML tables and keys."""
    cause, _, location = str(error).partition(" - at `$.")
    key_path = location.rstrip("`")
    unknown_field = re.fullmatch(r"Object contains unknown field `(.*)`", cause, re.DOTALL)
    if unknown_field:
        key = unknown_field[1]
        if not key_path:
            return f"unknown key `{key}`. {_build_key_hint(key, settings_type.__struct_fields__)}"
        return f"unknown key `{key_path}.{key}`. {_build_key_hint(key, _KEYS_BY_TABLE[key_path])}"
    if key_path == "upstream_api":
        cause = f"must be one of {', '.join(sorted(get_args(UpstreamApi)))}"
    cause = cause.replace(" | null", "").replace("`object`", "a table")
    return f"`{key_path}`: {cause}." if key_path else f"{cause}."


def _build_model_key_hint(key: str, value: Any) -> str:
    if _is_dotted_name_suffix(key, value):
        return 'Write a name with a dot in quotes: [models."gpt-5.1"].'
    if key in SamplingParams.__struct_fields__:
        return "It is a request parameter, which each client sends, not a model setting."
    if key in ("key", "api_key"):
        return "Set `key_env` to the name of the environment variable that contains the key."
    return _build_key_hint(key, MODEL_KEYS)


def _build_key_hint(key: str, valid_keys: tuple[str, ...]) -> str:
    matches = difflib.get_close_matches(key, valid_keys, 1, _MIN_KEY_SIMILARITY)
    if matches:
        return f"Did you mean `{matches[0]}`?"
    for table_name, table_keys in _KEYS_BY_TABLE.items():
        if key in table_keys:
            return f"It belongs in [{table_name}]."
    return f"The keys are {', '.join(valid_keys)}."


def _is_dotted_name_suffix(key: str, value: Any) -> bool:
    """Return whether `key` looks like the part of a model name after an unquoted dot."""
    if not isinstance(value, dict):
        return False
    if key[:1].isdigit() or not value:
        return True
    return any(
        child_key in MODEL_KEYS or _is_dotted_name_suffix(child_key, child)
        for child_key, child in value.items()
    )


def read_key(variable: str) -> str | None:
    """Return the API key in the environment `variable`, or None if it is unset or empty."""
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise SetupError(f"{variable} must be printable ASCII, because it is sent in a header.")
    return key or None


def read_previous_api_key() -> str | None:
    """Return the key whose stored responses this server takes over. "" stands for no key."""
    key = read_key(PREVIOUS_API_KEY_VARIABLE)
    return "" if key == "-" else key


def read_backend_key(settings: BackendSettings) -> str | None:
    """Return the key for an engine or upstream. A `key_env` other than the default must be set."""
    if not isinstance(settings, EngineSettings | UpstreamSettings) or settings.key_env is None:
        return None
    key = read_key(settings.key_env)
    if not key and settings.key_env != UPSTREAM_KEY_VARIABLE:
        raise SetupError(f"`key_env` names {settings.key_env}, which is not set.")
    return key


def build_model(settings: BackendSettings, limits: Limits = DEFAULT_LIMITS) -> Model:
    """Return a model that is not yet started. The server applies `fallback`."""
    return wrap_backend(build_backend(settings, limits), settings)


def wrap_backend(backend: Backend, settings: BackendSettings) -> Model:
    """Return the model that validates the turns of `backend` as `settings` specify."""
    if settings.strict_tools:
        backend = StrictToolsBackend(backend)
    has_fallback = settings.fallback is not None and not settings.deliver_violations
    if settings.retry_count or has_fallback:
        return RetryingModel(backend, settings.retry_count, has_fallback=has_fallback)
    return Model(backend, delivers_violations=settings.deliver_violations)


def build_backend(settings: BackendSettings, limits: Limits = DEFAULT_LIMITS) -> Backend:
    """Return a back end that is not yet started.

    Only the selected back end is imported, since some are slow to import or need an extra.
    """
    if isinstance(settings, UpstreamSettings):
        from callwright.backends.hosted import HostedBackend
        from callwright.backends.wrappers.composition import wrap_hosted_backend

        base_url, _ = parse_api_url(settings.upstream)
        backend = HostedBackend(
            base_url,
            settings.api,
            key=read_backend_key(settings),
            model=settings.model,
            reject_bad_calls=settings.reject_bad_calls,
            basic=settings.upstream_basic,
            limits=limits,
        )
        return wrap_hosted_backend(backend)

    from callwright.backends.self_hosted import SelfHostedBackend

    assert isinstance(settings, EmbeddedSettings | EngineSettings)
    return SelfHostedBackend(
        _build_engine(settings, limits),
        format=settings.format,
        template=settings.template and read_template(settings.template),
        constrain_auto=settings.constrain_auto,
        mask_bounds=settings.mask_bounds,
        limits=limits,
    )


def _build_engine(settings: EmbeddedSettings | EngineSettings, limits: Limits) -> "Engine":
    if isinstance(settings, EngineSettings):
        from callwright.engines import RemoteEngine

        return RemoteEngine(
            settings.engine,
            model=settings.model,
            key=read_backend_key(settings),
            context=settings.context,
            tokenizer=settings.tokenizer,
            limits=limits,
        )

    from callwright.backends.embedded import EmbeddedEngine

    return EmbeddedEngine(
        settings.model,
        context=settings.context,
        threads=settings.threads,
        quantization=settings.quantization,
        gpu_layers=settings.gpu_layers,
        parallel=settings.parallel,
        limits=limits,
    )
