"""Put into the Hugging Face cache what the scripts would download as they run, so that they can run offline."""

from topofuse import cli
from topofuse.benchmarks import BENCHMARKS
from topofuse.common.weights import download
from topofuse.geometry import find_encoder
from topofuse.model import checkpoint


def main() -> None:
    parser = cli.Parser(__doc__)
    add = parser.add_argument
    add("--models", nargs="+", default=[], help="as --model takes them")
    add("--encoders", nargs="+", default=[], help="as --geometry takes them")
    add("--benchmarks", nargs="+", default=[], choices=[name for name, each in BENCHMARKS.items() if each.hub_id])
    args = parser.parse_args()

    # A digest needs every tensor file, those of an adapter's base included, and so fetches them.
    for name in args.models:
        print(f"{name}: digest {checkpoint.find(name).digest()}", flush=True)
    for name in args.encoders:
        print(f"{name}: digest {find_encoder(name).weights.digest}", flush=True)
    for name in dict.fromkeys(args.benchmarks):
        benchmark = BENCHMARKS[name]
        assert benchmark.hub_id
        folder = download(benchmark.hub_id, None, [*benchmark.tables, *benchmark.media], "dataset")
        print(f"{benchmark.hub_id}: revision {folder.name}", flush=True)


if __name__ == "__main__":
    cli.run(main)
