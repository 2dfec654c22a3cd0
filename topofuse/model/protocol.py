"""A model as a benchmark's protocol shows it media."""

from pathlib import Path

from topofuse.benchmarks.base import MODELS_OWN, Benchmark
from topofuse.model import checkpoint
from topofuse.model.spec import ModelSpec, Preprocessing


def find_for(benchmark: Benchmark, model: str | Path, asked: Preprocessing) -> ModelSpec:
    """`checkpoint.find`, with the benchmark's system turn, and its preprocessing where `asked` leaves that open."""
    protocol = Preprocessing(benchmark.resize, benchmark.clips_as, benchmark.max_pixels, is_protocol=True)
    spec = checkpoint.find(model, asked, default=protocol)
    if benchmark.system != MODELS_OWN:
        spec.backbone.system = benchmark.system
    return spec
