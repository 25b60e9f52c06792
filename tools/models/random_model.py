"""Write a GGUF model of any size with seeded random weights, to compare one back end with another.

    python3 -m tools.models.random_model granite granite.gguf       granite-3.1-1b-a400m-instruct's shapes, in Q8_0
    python3 -m tools.models.random_model smollm2 small.gguf --layers 2 --vocabulary 1000
    python3 -m tools.models.random_model qwen4exp other.gguf --heads 10 --experts 40 --draft other-mtp.gguf

Every size is a flag; `FAMILY --help` lists them. Needs numpy only.
"""

from dataclasses import asdict, replace

from tools.command import parser_for
from tools.models import llama, qwen3, qwen4exp
from tools.models.gguf_file import write
from tools.models.weights import TYPES

# Small, and with counts that neither the real model nor the fixtures have.
QWEN4EXP = qwen4exp.Sizes(
    layers=3,
    width=384,
    vocabulary=1003,
    streams=3,
    rank=96,
    attention_interval=3,
    heads=6,
    kv_heads=1,
    head_width=128,
    indexer_heads=2,
    attended=32,
    delta_key_heads=1,
    delta_value_heads=5,
    experts=24,
    used=3,
    ffn=96,
    ple_layer=0,
    ple_heads=2,
    ple_rows=500,
)
PRESETS: dict[str, qwen4exp.Sizes | qwen3.Sizes | llama.Sizes] = {
    "qwen4exp": QWEN4EXP,
    "granite": llama.GRANITE,
    "smollm2": llama.SMOLLM2,
    **qwen3.TINY,
}


def write_qwen4exp(path: str, draft: str | None, size: qwen4exp.Sizes, kind: str, hollow: bool) -> None:
    name, tier = "Random qwen4exp", {"experts": f"{kind}+{kind}", "wide": "BF16", "narrow": "BF16", "other": kind}
    table_keys, table = qwen4exp.ngram_table(size)
    write(path, qwen4exp.model_keys(name, size, table_keys), [*qwen4exp.trunk(size, tier), table], hollow)
    if draft:
        write(draft, qwen4exp.model_keys(name, size, qwen4exp.draft_keys(size)), list(qwen4exp.draft_block(size)))


def main() -> None:
    parser = parser_for(__doc__)
    families = parser.add_subparsers(dest="family", required=True)
    for family, preset in PRESETS.items():
        options = families.add_parser(family)
        options.add_argument("output")
        options.add_argument("--type", choices=TYPES, default="Q8_0", help="of the matrices")
        if family.startswith(("qwen4exp", "qwen35")):
            options.add_argument("--draft", metavar="FILE", help="also write a draft block")
        if isinstance(preset, llama.Sizes):
            options.add_argument("--ffn-types", nargs="+", choices=TYPES, help="for one layer after another")
        else:
            options.add_argument("--hollow", action="store_true", help="leave holes for the model's weights")
        for name, default in asdict(preset).items():
            flag = "--" + name.replace("_", "-")
            options.add_argument(flag, type=int, default=default, help=f"{default:d} by default")
    args = parser.parse_args()
    size = replace(PRESETS[args.family], **{name: getattr(args, name) for name in asdict(PRESETS[args.family])})
    if isinstance(size, llama.Sizes):
        llama.write_model(args.output, args.family, size, args.type, args.ffn_types or [args.type])
    elif isinstance(size, qwen4exp.Sizes):
        write_qwen4exp(args.output, args.draft, size, args.type, args.hollow)
    else:
        model = qwen3.Model(f"Random {args.family}", size, lambda _role, _layer: args.type)
        write(args.output, model.keys(), list(model.trunk()), args.hollow)
        if getattr(args, "draft", None):
            write(args.draft, model.keys(draft=True), list(model.draft_block()))


if __name__ == "__main__":
    main()
