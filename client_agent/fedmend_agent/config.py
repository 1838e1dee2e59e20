"""The schema of site.toml: data paths, models, policy and network settings."""

import math
from typing import Annotated, get_args

import tomli_w
from pydantic import AfterValidator, Field, PositiveInt, StringConstraints

from fedmend.data.mapping import SiteMapping
from fedmend.data.view_config import ViewConfig
from fedmend.settings import Name, Settings, check_name
from fedmend.site.output_filter import MIN_ROWS
from fedmend.study.model_spec import ModelKind
from fedmend.study.spec import MAX_EPSILON

POLICY_DELTA = 1e-5
"""The δ at which the policy's limits on ε are stated."""

Location = Annotated[str, StringConstraints(min_length=1)]
"""A path, absolute or relative to the site's directory."""
NameOrWildcard = Annotated[
    str, AfterValidator(lambda name: name if name == "*" else check_name(name))
]


def _check_total_epsilon(epsilon: float) -> float:
    if MAX_EPSILON < epsilon < math.inf:
        raise ValueError(f"must be at most {MAX_EPSILON}, or inf; got {epsilon:g}")
    return epsilon


class Policy(Settings):
    """The `[policy]` table: limits that the agent enforces whatever the coordinator requests."""

    studies: tuple[NameOrWildcard, ...] | None = None
    """The studies to serve, with no approval. None: those that the site has approved."""
    models: tuple[ModelKind, ...] = get_args(ModelKind)
    encoders: tuple[Location, ...] | None = None
    """Glob patterns of the Hugging Face repositories that the site fetches. None: see
    `get_allowed_encoders`."""
    max_weights: PositiveInt = 200_000_000
    min_rows: int = Field(default=MIN_ROWS, ge=MIN_ROWS)
    """The fewest rows from which a gradient, a mean or a count may be computed."""
    max_probes: int = Field(default=30, ge=0)
    """The limit per stage. GPAEC uses 10, and 10 more when a restore restarts the stage."""
    max_epsilon: float = Field(default=8.0, ge=0.1, allow_inf_nan=True)
    """The limit for each study, at POLICY_DELTA. Infinity also allows a study without noise."""
    max_total_epsilon: Annotated[float, AfterValidator(_check_total_epsilon)] = Field(
        default=math.inf, ge=0.1, allow_inf_nan=True
    )
    """The limit for all private studies together, at POLICY_DELTA."""
    roster_fingerprints: tuple[str, ...] | None = None
    """Under secure aggregation, trusted rosters. If set, the site trains with no untrusted one."""

    def get_allowed_encoders(self) -> tuple[str, ...]:
        """Return `encoders`. By default, a study that nobody approved gets only the backbone."""
        if self.encoders is not None:
            return self.encoders
        return ("*",) if self.studies is None else ("microsoft/resnet-50",)


class NetworkConfig(Settings):
    """The `[network]` table: the proxy and the client certificate."""

    proxy: str | None = None
    """http://HOST:PORT, or "" for no proxy. None: use the *_proxy environment variables."""
    certificate: Location | None = None
    key: Location | None = None
    """None if the `certificate` file also contains the key."""


class StorageConfig(Settings):
    """The `[storage]` table: bounds on the disk space that the agent uses."""

    sent_values_mb: int = Field(default=100, ge=0)
    """The megabytes of replies kept for `client_agent sent --values`."""


class SiteConfig(Settings):
    """The contents of site.toml."""

    data: Location | None = None
    encoders: tuple[Location, ...] = ()
    """Directories with copies of encoders, which are recognized by their digests."""
    study_data: dict[Name, Location] = Field(default_factory=dict)
    """Overrides of `data`, by study name."""
    mapping: dict[Name, SiteMapping] = Field(default_factory=dict)
    """The site's own column names, codes and units, by study name."""
    review: dict[Name, ViewConfig] = Field(default_factory=dict)
    """Further columns and a link to show with each case, by study name."""
    models: dict[Name, Location] = Field(default_factory=dict)
    """Custom models, as FILE.py:FUNCTION, and pretrained weights, as FILE.safetensors. A study
    refers to the former by name and to the latter by digest, and supplies no code."""
    predictions: dict[Name, Location] = Field(default_factory=dict)
    """The source of given predictions, by study name, unless they are columns of the data."""
    policy: Policy = Policy()
    network: NetworkConfig = NetworkConfig()
    storage: StorageConfig = StorageConfig()


def render_config_template(data_path: str | None, max_epsilon: float | None = None) -> str:
    """Return an initial site.toml that sets the arguments given and comments out the rest."""
    policy = Policy()
    epsilon_line = (
        f"# max_epsilon = {policy.max_epsilon:g}"
        if max_epsilon is None
        else f"max_epsilon = {max_epsilon:g}"
    )
    data_line = tomli_w.dumps({"data": data_path}) if data_path else '# data = "/srv/records.csv"\n'
    return f"""\
# Relative paths start from this file's directory.
{data_line}# encoders = ["/srv/encoders/rad-dino"]  # Your own copies, which need no network.

[study_data]  # For a study that reads something other than `data`.
# chest = "/srv/scans"

# [mapping.heart]  # Your own names, codes and units, for one study.
# columns.cholesterol = "CHOL"
# units.cholesterol = 38.67

# [review.heart]  # Shown to your reviewers with each case, for one study. Never sent.
# columns = ["ECG report"]
# link = "https://records.example.org/patient/{{id}}"

[models]  # Your own networks, by the name that a study asks for.
# my-net = "my_net.py:build"
# my-weights = "pretrained.safetensors"  # Found by its digest.

[predictions]  # For a study that trains no model, unless your data has their columns.
# heart = "predictions.csv"  # Or "model.onnx", "model.safetensors" or "predict.py:predict".

[policy]
# studies = ["heart"]  # Served with no approval. Unset: see `client_agent approve`.
# models = ["linear", "mlp", "cnn", "custom", "encoder", "given"]
# encoders = ["facebook/*"]  # May be fetched. Unset: those of approved studies.
# max_weights = {policy.max_weights:_}
# min_rows = {policy.min_rows}
# max_probes = {policy.max_probes}
{epsilon_line}  # For each study. inf also allows a study that adds no noise.
# max_total_epsilon = 20  # For all studies together. Unset: no limit.
# roster_fingerprints = []  # For secure aggregation: see `client_agent peers`.

[network]
# proxy = "http://proxy.example.org:3128"
# certificate = "client.pem"
# key = "client.key"

[storage]
# sent_values_mb = {StorageConfig().sent_values_mb}
"""
