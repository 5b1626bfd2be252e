"""The server's settings: `MIDWATCH_*` variables, then `config.toml` in the home."""

import tomllib
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    field_validator,
)
from pydantic_settings import (
    BaseSettings,
    InitSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from midwatch.home import default_home
from midwatch.model.errors import Invalid
from midwatch.model.fields import Duration, IndexUrl, Size, rule
from midwatch.model.llm.price_overrides import ModelRate
from midwatch.model.schedules.cron import read_expression
from midwatch.model.text.escape import decode_file
from midwatch.model.units import MiB


def _absolute(path: Path) -> Path:
    if not path.expanduser().is_absolute():
        raise ValueError("it has to be an absolute path")
    return path.expanduser()


class MappedHost(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    to: str
    tenants: tuple[str, ...] | None = None


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="MIDWATCH_", env_ignore_empty=True, frozen=True)

    home: Path = Field(default_factory=default_home)
    url: str | None = None
    api_key: SecretStr | None = None
    log_format: Literal["json", "text"] = "json"

    # The API
    listen: str = "127.0.0.1:8420"
    public_url: str | None = None
    rate_limit: Annotated[int, Field(ge=1)] = 200

    # Records and files
    database_url: SecretStr | None = None
    master_key_file: Path | None = None
    s3_url: str = "http://127.0.0.1:9000"
    s3_bucket: str = "midwatch"
    s3_region: str = ""
    s3_access_key: str = ""
    s3_secret_key: SecretStr = SecretStr("")
    s3_session_token: SecretStr = SecretStr("")
    s3_instance_role: bool = False
    s3_ca_file: Path | None = None
    disk_reserve: Size = 512 * MiB
    backup_to: Annotated[Path, AfterValidator(_absolute)] | None = None
    backup_schedule: Annotated[str, AfterValidator(rule(read_expression))] = "0 6 * * *"

    # Temporal
    temporal_address: str = "127.0.0.1:7233"
    temporal_namespace: str = "default"
    temporal_ui_url: str | None = None
    temporal_api_key: SecretStr | None = None
    temporal_tls: bool = False
    temporal_ca_file: Path | None = None
    temporal_cert_file: Path | None = None
    temporal_key_file: Path | None = None
    temporal_encrypt: bool = False

    # A worker's host
    docker_host: str = "unix:///var/run/docker.sock"
    docker_data: Path | None = None
    runtime: str = "runsc-midwatch"
    socket_folder: Path | None = None
    base_image: str | None = None
    pool_size: Annotated[int, Field(ge=0)] = 2
    host_memory: Size | None = None
    host_slots: Annotated[int, Field(ge=1)] = 64
    drain_timeout: Duration = timedelta(seconds=30)
    host_grace: Duration = timedelta(minutes=2)
    max_processes: Annotated[int, Field(ge=16)] = 512
    max_log: Size = 256 * MiB
    trace: Literal["off", "summary", "all"] = "summary"
    metrics_listen: str | None = None

    # Where dependencies come from. Unset, each installer uses its own default.
    python_index: IndexUrl | None = None
    npm_registry: IndexUrl | None = None

    # The gateway
    token_ttl: Annotated[int, Field(ge=2, le=600)] = 600
    egress_ca_file: Path | None = None
    egress_hosts: dict[str, str | MappedHost] = {}
    model_prices: dict[str, ModelRate] = {}

    # Tiers, billing and monitoring
    tiers_file: Path | None = None
    billing_format: Literal["cloudevents", "stripe"] = "cloudevents"
    billing_meters: tuple[str, ...] = ("runs",)
    billing_url: str | None = None
    billing_key: SecretStr | None = None
    heartbeat_url: SecretStr | None = None
    stall_timeout: Duration = timedelta(minutes=2)

    @field_validator("stall_timeout")
    @classmethod
    def _leaves_time_to_answer(cls, timeout: timedelta) -> timedelta:
        if timeout < timedelta(seconds=10):
            raise ValueError("it must be 10s or more")
        return timeout

    @property
    def records_url(self) -> str:
        if self.database_url:
            return self.database_url.get_secret_value()
        return f"sqlite:///{self.home / 'records' / 'midwatch.db'}"

    @property
    def master_key_path(self) -> Path:
        return self.master_key_file or self.home / "master.key"

    @property
    def link_base(self) -> str:
        """The base URL of links in messages."""
        return (self.public_url or f"http://{self.listen}").rstrip("/")

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        home = Path(init_settings().get("home") or default_home())
        # stack.toml is written by `up`, with the ports and credentials of the embedded stack.
        files = (InitSettingsSource(cls, _read(home / n)) for n in ("config.toml", "stack.toml"))
        return init_settings, env_settings, *files


def load_settings() -> Settings:
    try:
        return Settings(home=default_home())
    except ValidationError as error:
        fault = error.errors()[0]
        name = str(fault["loc"][0])
        cause = fault["msg"].removeprefix("Value error, ").rstrip(".")
        raise Invalid(
            f"The setting {name} is wrong ({cause}); correct MIDWATCH_{name.upper()} or "
            f"{default_home() / 'config.toml'}."
        ) from None
    except SettingsError as error:
        raise Invalid(f"A MIDWATCH_ variable is not valid JSON ({error}); correct it.") from None


def _read(path: Path) -> dict[str, Any]:
    try:
        document = tomllib.loads(decode_file(path.read_bytes(), str(path)))
    except FileNotFoundError:
        return {}
    except tomllib.TOMLDecodeError as error:
        raise Invalid(f"{path} is not valid TOML ({error}); correct it.") from None
    return {key.lower().removeprefix("midwatch_"): value for key, value in document.items()}
