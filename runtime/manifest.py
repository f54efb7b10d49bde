"""manifest.json: what a bundle is, where it came from, and how it did at the gate."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from moeforge.runtime.errors import BundleError

MANIFEST = "manifest.json"
FORMAT_VERSION = 1
HALF_TYPES = {"bf16": "BFLOAT16", "fp16": "FLOAT16"}  # as ONNX names them
LEAST_CAPABILITY = {"bf16": 80, "fp16": 75}  # of a GPU that computes in them
LEAST_TRITON_CAPABILITY = 80


@dataclass(frozen=True)
class Origin:
    model: str  # a Hub id or an absolute path
    revision: str  # the Hub commit, or a digest of the folder's file sizes and times
    weights_hash: str

    @property
    def name(self) -> str:
        """Without any local path, for reports that are shared."""
        return Path(self.model).name if Path(self.model).is_absolute() else self.model


@dataclass(frozen=True)
class Recipe:
    """What was asked for. With the origin, it decides whether a bundle is up to date."""

    target: str
    precision: str
    max_context: int
    max_batch: int
    versions: dict[str, str]
    experts: str = "standard"  # or "plugin"
    calibration: str | None = None  # the hash of the user's calibration text


@dataclass(frozen=True)
class Dimensions:
    vocabulary: int
    context: int
    layers: int
    kv_heads: int
    head_size: int
    sparse_layers: int
    experts: int
    top_k: int
    probes: int  # projections of the residual stream, after each attention and each MLP


@dataclass(frozen=True)
class GpuPlan:
    """What a bundle asks of its GPU."""

    capability: int  # 89 for 8.9: the only one that TensorRT engines run on, the least for other targets
    half: str  # bf16 or fp16: the type of the products and of the cache
    memory_bytes: int  # with one row of the cache, and without the driver's own
    row_bytes: int  # for each further row
    weight_bytes_per_token: int  # read to decode one row
    activation_bytes: dict[str, int]  # by engine, as TensorRT's builder reports them; for `triton`, an estimate


@dataclass(frozen=True)
class Plan:
    """How a backend runs the bundle's files."""

    backend: str
    chunk: int  # the most prompt tokens in one step
    graph: str
    decode_graph: str | None = None  # takes over for one new token in each of up to `decode_rows` rows
    decode_rows: int = 0
    notes: list[str] = field(default_factory=list)  # where the build had to leave the fast path
    gpu: GpuPlan | None = None

    @property
    def graphs(self) -> list[str]:
        return [graph for graph in (self.graph, self.decode_graph) if graph]

    def graph_for(self, rows: int, tokens: int) -> str:
        return self.decode_graph if self.decode_graph and tokens == 1 and rows <= self.decode_rows else self.graph


@dataclass(frozen=True)
class Manifest:
    model_type: str
    origin: Origin
    recipe: Recipe
    dimensions: Dimensions
    plan: Plan
    end_tokens: list[int]
    special_tokens: dict[str, str]  # what a chat template may refer to, such as bos_token
    files: dict[str, str]  # name -> hash
    gate: dict[str, Any]  # the verdict and its headline figures

    def as_json(self) -> str:
        fields = asdict(self)
        return json.dumps({"format_version": FORMAT_VERSION, **fields, "checksum": _checksum(fields)}, indent=2) + "\n"


def _checksum(fields: dict[str, Any]) -> str:
    """Of the values, so that an editor's line ends or byte-order mark do no harm."""
    return xxhash.xxh3_64_hexdigest(json.dumps(fields, sort_keys=True).encode())


def engine_of(graph: str) -> str:
    """The file that TensorRT compiles a graph into."""
    return graph.removesuffix(".onnx") + ".engine"


def read_manifest(folder: Path) -> Manifest:
    file = folder / MANIFEST
    if not file.is_file():
        raise BundleError(f"{folder} is not a bundle: it has no {MANIFEST}. `moeforge build MODEL` makes one.")
    try:
        fields = json.loads(file.read_bytes())
        version = fields.pop("format_version")
        if version == FORMAT_VERSION:
            if "checksum" in fields and fields.pop("checksum") != _checksum(fields):
                raise ValueError("it does not match its checksum")
            if gpu := fields["plan"].get("gpu"):
                fields["plan"]["gpu"] = GpuPlan(**gpu)
            parts = {"origin": Origin, "recipe": Recipe, "dimensions": Dimensions, "plan": Plan}
            return Manifest(**fields | {name: part(**fields[name]) for name, part in parts.items()})
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise BundleError(f"{file} is damaged ({error!r}). Copy or build the bundle again.") from error
    raise BundleError(
        f"{file} has format version {version}, and this moeforge reads version {FORMAT_VERSION}. Upgrade moeforge."
    )
