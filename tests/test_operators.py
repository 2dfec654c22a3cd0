"""A copy of train_fusion.py with another operator gives the model that it trained, or is refused."""

import json
import shutil
import sys

import pytest
import torch

import topofuse
import train_fusion
from helpers import ROOT, arguments, first_gradient, log, logits, noise, python, script, subset, tensors
from test_docs import blocks, patched
from topofuse.common import code
from topofuse.common.errors import UserError
from topofuse.model import checkpoint
from topofuse.training.checkpoints import Checkpoints

SOURCE = (ROOT / "train_fusion.py").read_text()
DIFFS = [text for language, text in blocks(ROOT / "docs/changing.md") if language == "diff"]
GATE = patched(patched(SOURCE, DIFFS[0]), DIFFS[1])
ROUTER = patched(patched(SOURCE, DIFFS[2]), DIFFS[3])
FEATURES = "features = self.mergers[index](geometry[geometry_layer])  # (N, D)\n"
ADDED = "hidden = masked_scatter_add(hidden, features, visual)  # Eq. 9-10\n"
LAST_IN_MAKE_TRAINABLE = "    for name, reading in readings.items():\n        heads ="
FORWARD = "    logits, states = model(batch, layers)"


def edited(old, new, source=SOURCE):
    assert source.count(old) == 1
    return source.replace(old, new)


def after(line, more):
    return edited(line, f"{line}{' ' * 16}{more}\n")


def in_make_trainable(*lines):
    return edited(LAST_IN_MAKE_TRAINABLE, "".join(f"    {line}\n" for line in lines) + LAST_IN_MAKE_TRAINABLE)


OPERATORS = {"gate": GATE, "router": ROUTER, "activation": edited("F.gelu(", "F.silu(")}


@pytest.fixture
def flags(smolvlm, dinov2, data, tmp_path):
    own = dict(model=smolvlm, geometry=dinov2, data=data, pairs=["1:0", "2:0", "3:1"], merger_width=8, lora=True)
    return own | dict(steps=3, batch_size=2, lr=3e-2, warmup=0, save_every=2, workers=0, out=tmp_path / "run")


@pytest.fixture
def train(flags, tmp_path, monkeypatch):
    """Runs a copy as its own program would: it sees no other script's classes, and leaves none of its own behind."""

    def run(source, **more):
        (tmp_path / "mine.py").write_text(source)
        module = sys.modules[code.run_file(tmp_path / "mine.py")]
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "mine", module)
            others = code.subclasses

            def own_first(base, files=()):
                given = [cls for cls in others(base, files) if code.is_from_file(cls)]
                return given + [value for value in vars(module).values() if value in base.__subclasses__()]

            patch.setattr(code, "subclasses", own_first)
            return script("mine", **flags | more)

    return run


def opened(folder, *files):
    return checkpoint.load(checkpoint.find(folder, code=files), torch.device("cpu"), "float32")


@pytest.mark.parametrize("name", OPERATORS)
def test_it_opens_as_it_was_trained_with_its_code_and_not_without(train, tmp_path, monkeypatch, name):
    trained, finish = [], Checkpoints.finish
    monkeypatch.setattr(
        Checkpoints, "finish", lambda run, model, *more: trained.append(model) or finish(run, model, *more)
    )
    run = train(OPERATORS[name])
    assert torch.equal(logits(opened(run, tmp_path / "mine.py")), logits(trained[0]))
    assert "mine.py" in (run / "final/README.md").read_text()

    for folder in (run, run / "checkpoints/step-0000002"):
        with pytest.raises(UserError, match=r"operator LayeredFusion of mine\.py.*something else; give --code[^\n]*$"):
            opened(folder)

    resumed = shutil.copytree(run, tmp_path / "resumed", ignore=shutil.ignore_patterns("final"))
    torch.testing.assert_close(tensors(train(OPERATORS[name], out=resumed)), tensors(run), atol=0, rtol=0)


@pytest.mark.slow
def test_every_script_takes_code_and_refuses_the_model_without(train, data, tmp_path):
    run = train(GATE)
    frame = next(data.glob("scenes/*/t0/frames/*"))
    short = dict(data=data, steps=1, batch_size=2, workers=0)
    commands = {
        "evaluate run": dict(benchmark="synspat", data=data, limit=2, max_new_tokens=2, workers=0, out=tmp_path / "a"),
        "evaluate ask Where?": dict(media=frame, max_new_tokens=2),
        "probe roi": dict(image=frame, box=[9, 9, 50, 50], out=tmp_path / "b"),
        "train_dirichlet": short
        | dict(no_basis=True, lora_layers="3", threshold=0.1, eval_every=0, out=tmp_path / "c"),
        "train_fusion": short | dict(lora=True, lr=1e-2, out=tmp_path / "d"),
    }
    for command, more in commands.items():
        with pytest.raises(UserError, match=r"give (--)?code"):
            script(command, model=run, **more)
        script(command, model=run, code=tmp_path / "mine.py", **more)

    gate = "fusion.safetensors/gates.0.weight"
    assert torch.equal(tensors(tmp_path / "c")[gate], tensors(run)[gate])
    assert not torch.equal(tensors(tmp_path / "d")[gate], tensors(run)[gate])
    assert topofuse.load(tmp_path / "c", "cpu", code=tmp_path / "mine.py").logits(noise(1), "Where?").isfinite().all()
    with pytest.raises(UserError, match=r"of mine\.py"):
        topofuse.load(tmp_path / "c", "cpu")


@pytest.mark.parametrize(
    "old, new",
    [
        ("F.gelu(self.up(windows))", "F.gelu(self.up(windows), approximate='tanh')"),
        ("norm=self.norm_kind)", "norm=self.norm_kind, eps=1e-5)"),
        ("(hidden, features, visual)", "(hidden, 1.001 * features, visual)"),
        ("(hidden, features, visual)", "(hidden, features.flip(1), visual)"),
        ("geometry[geometry_layer]", "geometry[max(geometry)]"),
    ],
)
@pytest.mark.slow
def test_an_edit_in_place_is_noticed_while_the_mergers_are_still_zero(train, tmp_path, old, new):
    run = train(GATE, lr=0)
    assert not tensors(run)["fusion.safetensors/mergers.0.down.weight"].any()
    changed = edited(old, new, GATE)
    with pytest.raises(UserError, match="another --out"):
        train(changed, lr=0)
    with pytest.raises(UserError, match="computes something else"):
        opened(run, tmp_path / "mine.py")
    shutil.rmtree(run / "final")
    with pytest.raises(UserError, match="another operator than the one in this script"):
        train(changed, lr=0)


def test_a_copy_that_leaves_the_operator_alone_needs_no_code(train):
    run = train(edited("# Eq. 7-8.", "# Two layers.").replace("windows", "squares"))
    assert opened(run).fusion.mergers[0].down.weight.any()
    assert "code=" not in (run / "final/README.md").read_text()


def test_a_copy_does_not_go_on_training_another_operator_in_silence(train, flags, tmp_path):
    shipped = script("train_fusion", **flags | {"out": tmp_path / "shipped"})
    with pytest.raises(UserError, match=r"fused by the operator LayeredFusion of train_fusion\.py, and it computes"):
        train(GATE, model=shipped)


def test_a_run_of_format_1_is_refused_by_an_operator_that_was_edited_in_place(tmp_path, monkeypatch):
    shutil.unpack_archive(ROOT / "tests/stored/release-0.4.1.zip", tmp_path)
    monkeypatch.setattr(code, "subclasses", lambda base, files: [train_fusion.LayeredFusion])
    monkeypatch.setitem(sys.modules, "topofuse.train_fusion", train_fusion)
    for folder in ("fused", "layer-norm"):
        assert checkpoint.find(tmp_path / folder).fusion
        with monkeypatch.context() as patch:
            patch.setattr(train_fusion.F, "gelu", torch.relu)
            with pytest.raises(UserError, match="computes something else"):
                checkpoint.find(tmp_path / folder)


HOOK = "model.decoder.layers[1].register_forward_hook"
HEAD = "model.extra = nn.Linear(32, 32); nn.init.zeros_(model.extra.weight)"
REFUSED = {
    "text": (after(ADDED, "hidden = hidden * 1.1"), "changes text tokens"),
    "question": (after(FEATURES, "features = features * hidden[:, -1].mean().sigmoid()"), "reads the question"),
    "batch": (after(FEATURES, "features = features - features.sum(0)"), "other samples"),
    "batch norm": (
        edited("        self.mergers =", "        self.n = nn.BatchNorm1d(2)\n        self.mergers ="),
        "batch norm",
    ),
    "no frames": (after(ADDED, "hidden = hidden + 0 * hidden[visual].mean()"), "not finite"),
    "attribute": (
        edited(
            LAST_IN_MAKE_TRAINABLE,
            f"    model.fusion.scale = 2\n{LAST_IN_MAKE_TRAINABLE}",
            after(FEATURES, "features = features * getattr(self, 'scale', 1)"),
        ),
        "would open as another operator",
    ),
    "hook": (in_make_trainable(HEAD, f"{HOOK}(lambda _, x, y: y + model.extra(y))"), "a hook changes"),
    "in place": (in_make_trainable(f"{HOOK}(lambda _, x, y: (y.mul_(2), None)[1])"), "a hook changes"),
    "tower": (in_make_trainable("model.stock.model.connector.register_forward_hook(lambda _, x, y: 2 * y)"), "a hook"),
    "for one pass": (
        edited(FORWARD, f"    with {HOOK}(lambda _, x, y: 2 * y):\n    {FORWARD}"),
        "a hook changes",
    ),
    "wrapped": (
        in_make_trainable("layer = model.decoder.layers[1]", "layer.mlp = nn.Sequential(layer.mlp, nn.Linear(32, 32))"),
        r"depends on stock\..*mlp\.1",
    ),
    "input": (
        edited(FORWARD, f"    batch.vision = model.extra(batch.vision)\n{FORWARD}", in_make_trainable(HEAD)),
        r"depends on extra\.",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_opening_would_get_wrong_is_refused_and_nothing_is_saved(train, tmp_path, case):
    source, message = REFUSED[case]
    with pytest.raises(UserError, match=message):
        train(source)
    assert not list(tmp_path.glob("run/**/*.safetensors"))


def test_a_hook_may_read(train):
    run = train(in_make_trainable("model.seen = []", f"{HOOK}(lambda _, x, y: model.seen.append(y.shape) or y)"))
    assert len(log(run)) == 3


def test_an_operators_dropout_and_buffers_behave_as_a_layers(train, data, tmp_path):
    source = after(FEATURES, "self.calls += self.training; features = F.dropout(features, 0.5, self.training)")
    source = edited(
        "        self.mergers =",
        "        self.register_buffer('calls', torch.zeros(()))\n        self.mergers =",
        source,
    )
    run = train(source, eval_data=data, eval_every=1)
    assert tensors(run)["fusion.safetensors/calls"] == 3 * 2 * 3  # steps, samples and pairs; no validation
    resumed = shutil.copytree(run, tmp_path / "resumed", ignore=shutil.ignore_patterns("final"))
    torch.testing.assert_close(tensors(train(source, out=resumed)), tensors(run), atol=0, rtol=0)


def test_a_gate_gives_one_gradient_however_the_batch_is_run(train, data, tmp_path):
    awake = edited("        nn.init.zeros_(self.down.weight)\n", "", GATE)
    one_step = dict(steps=1, save_every=1, batch_size=8, lora_dropout=0, data=subset(data, tmp_path / "data", 8))
    plain = train(awake, **one_step, no_frozen_cache=True, out=tmp_path / "plain")
    fast = train(awake, **one_step, pack=True, micro_batch=2, out=tmp_path / "fast")
    assert log(plain)[0]["tokens"] > log(fast)[0]["tokens"] and not log(plain)[0]["skipped"]
    torch.testing.assert_close(first_gradient(fast), first_gradient(plain), atol=1e-5, rtol=1e-3)


# --- The dry run ---


@pytest.mark.parametrize("name", ["gate", "router"])
@pytest.mark.slow
def test_the_dry_run_traces_the_copys_operator(train, capsys, name):
    train(OPERATORS[name], dry_run=True)
    assert "Estimated peak memory" in capsys.readouterr().out


@pytest.mark.slow
def test_the_dry_run_traces_the_copys_loss(train, tmp_path):
    def tensors_gb(source):
        return json.loads((train(source, dry_run=True) / "dry-run/report.json").read_text())["memory"]["tensors_gb"]

    hungry = edited('    return terms | {"loss": loss}', '    return {"loss": loss + logits.new_ones(10**9).sum()}')
    assert tensors_gb(hungry) - tensors_gb(SOURCE) == pytest.approx(4, abs=0.01)


def test_the_dry_run_names_the_line_that_needs_values(train, capsys):
    out = train(after(FEATURES, "features = features * (features.sum().item() < 1e9)"), dry_run=True)
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "meta device" in line]
    assert "mine.py:" in line and json.loads((out / "dry-run/report.json").read_text())["memory"] is None


# --- An encoder of one's own ---


def test_an_encoder_that_was_edited_is_refused(tmp_path, monkeypatch):
    shutil.unpack_archive(ROOT / "tests/stored/release-0.4.1.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "stored_encoder.py"
    run = script(json.loads((tmp_path / "recorded.json").read_text())["commands"]["own-encoder"], code=path, out="new")
    assert topofuse.load(run, "cpu", "bfloat16", code=path).vlm.geometry.patch == 16
    with pytest.raises(UserError, match=r"encoder StoredVit; give code with stored_encoder\.py"):
        topofuse.load(run, "cpu")

    path.write_text(edited("(0.5, 0.5, 0.5)", "(0.2, 0.5, 0.7)", path.read_text()))
    with pytest.raises(UserError, match="StoredVit that computed something else"):
        topofuse.load(run, "cpu", code=path)


# --- As programs ---


@pytest.mark.slow
def test_a_copy_trains_on_two_ranks_as_on_one(train, flags, tmp_path):
    pytest.importorskip("deepspeed")
    alone = train(ROUTER, lora_dropout=0)
    name, words = arguments("mine", flags | dict(lora_dropout=0, out=tmp_path / "two"))
    python(tmp_path / f"{name}.py", *words, ranks=2)
    assert [row["loss"] for row in log(tmp_path / "two")] == pytest.approx(
        [row["loss"] for row in log(alone)], rel=1e-4
    )


def test_the_trainers_have_one_loop():
    loops = {text[text.index("def main(") :] for text in (SOURCE, (ROOT / "train_dirichlet.py").read_text())}
    assert len(loops) == 1


# --- Settings and state of one's own ---

KEYWORD = edited(
    "]], **settings: Any) -> None:\n        super().__init__(pairs)\n",
    "]], top=64, **settings):\n        super().__init__(pairs)\n        self.top = top\n",
)


def with_top(value):
    return edited("args.pairs, **settings))", f"args.pairs, top={value}, **settings))", KEYWORD)


def test_a_keyword_that_the_trial_cannot_see_is_recorded_all_the_same(train, tmp_path):
    run = train(with_top(8))
    assert opened(run, tmp_path / "mine.py").fusion.top == 8
    for more in ({}, dict(model=run, out=tmp_path / "later", code=tmp_path / "mine.py")):
        with pytest.raises(UserError, match="its top is 8, not 9"):
            train(with_top(9), **more)


def test_a_new_setting_at_its_default_or_an_appending_flag_lets_a_run_resume(train):
    def with_flag(source):
        source = edited('    add("--lora",', '    add("--tag", action="append")\n    add("--lora",', source)
        return edited('    args.clips_as = "images"\n', '    args.clips_as = args.derived = "images"\n', source)

    shutil.rmtree(train(with_flag(SOURCE), tag="a") / "final")
    assert (train(with_flag(with_top(64)), tag="a", lr=None) / "final").is_dir()


def test_a_subclass_does_not_take_its_parents_result(train):
    train(SOURCE)
    subclass = (
        "class Twice(LayeredFusion):\n    def forward(self, *x):\n        return 2 * super().forward(*x) - x[1]\n"
    )
    source = edited("def make_trainable(", f"{subclass}def make_trainable(").replace(
        "encoder, LayeredFusion(", "encoder, Twice("
    )
    with pytest.raises(UserError, match="another --out"):
        train(source)


def test_counters_indices_and_notes_are_the_operators_own(train, tmp_path):
    state = "self.register_buffer('seen', torch.tensor(0)); self.register_buffer('order', torch.randperm(32))"
    state += "; self.notes = []"
    use = "self.seen += self.training; features = features[:, self.order] * (self.seen / 9).clamp(max=1)"
    use += "; self.notes.append(1)"
    source = edited("        self.mergers =", f"        {state}\n        self.mergers =", after(FEATURES, use))
    source = edited(
        '    return terms | {"loss": loss}',
        '    return {"loss": loss, "notes": len(model.fusion.notes) + (model.fusion.notes.clear() or 0)}',
        source,
    )
    run = train(source)
    assert [step["notes"] for step in log(run)] == [2 * 3] * 3  # samples and pairs
    assert opened(run, tmp_path / "mine.py").fusion.seen == 18
