"""A fused model as a transformers model. The reference is the model that it was exported from, run by topofuse."""

import base64
import http.server
import json
import shutil
import threading
from urllib.parse import unquote, urlsplit

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from safetensors.torch import load_file, save_file

import tiny
import topofuse
import topofuse.hf
from helpers import CPU, contents, fuse, load, logits, noise, python, save, script, write_video
from test_handing_on import Hub
from test_released import write
from topofuse.common import code
from topofuse.common.errors import UserError
from topofuse.fusion import Fusion
from topofuse.geometry import Dinov2, find_encoder
from topofuse.model import checkpoint
from topofuse.model.inputs import conversation

CLOSE = dict(atol=1e-4, rtol=0)
AS_TENSORS = dict(tokenize=True, return_dict=True, return_tensors="pt")
SHORT = dict(steps=1, batch_size=2, lr=1e-2, warmup=0, workers=0)


def user(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return {"role": "user", "content": content}


def open_auto(folder, **options):
    model = hf.AutoModelForImageTextToText.from_pretrained(folder, **options)
    options.pop("dtype", None)
    return model, hf.AutoProcessor.from_pretrained(folder, **options)


def prompt(processor, chats, **options):
    return processor.apply_chat_template(chats, add_generation_prompt=True, **AS_TENSORS, **options)


@torch.no_grad()
def first_logits(model, processor, *parts):
    return model(**prompt(processor, [user(*parts)])).logits[0, -1]


def tuned_run(base, encoder, run, pairs=((1, -1), (2, 1), (3, 2))):
    """Fused, and with an adapter that does something."""
    model = load(base, "fit:112" if "qwen" in base.name else None)
    fuse(model, encoder, pairs).add_lora([1, 3], 2, 2, 0.0)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    save(model, run)
    return run


@pytest.fixture(scope="module")
def exports(dinov2, tmp_path_factory):
    """Gives a base model's fused run as topofuse opens it, and its export."""
    made = {}

    def of(base):
        if base not in made:
            root = tmp_path_factory.mktemp("exports")
            topofuse.hf.export(tuned_run(base, dinov2, root / "run"), root / "merged")
            made[base] = topofuse.load(root / "run", "cpu"), root / "merged"
        return made[base]

    return of


@pytest.fixture
def encoder_calls(monkeypatch):
    calls = []
    encode = Dinov2.encode
    monkeypatch.setattr(Dinov2, "encode", lambda *arguments: calls.append(1) or encode(*arguments))
    return calls


# --- It behaves as trained ---


def test_a_padded_batch_of_unlike_samples_is_answered_as_topofuse_answers_each(vlm, exports):
    ours, folder = exports(vlm)
    model, processor = open_auto(folder)
    media = [noise(1, (120, 120)), [], [*noise(1, (96, 64), seed=1), *noise(1, (50, 90), seed=2)]]
    questions = ["Is the red cube closer?", "Is", "Which is behind the blue sphere or the cone?"]
    chats = [[user(*images, question)] for images, question in zip(media, questions, strict=True)]
    samples = [
        conversation(ours.vlm.backbone, [("<image>" * len(images) + question, "yes")], images)
        for images, question in zip(media, questions, strict=True)
    ]
    expected = torch.stack([logits(ours.vlm, sample)[0] for sample in samples])

    for side in ("right", "left"):
        inputs = prompt(processor, chats, processor_kwargs=dict(padding=True, padding_side=side))
        for ids, mask, sample in zip(inputs.input_ids, inputs.attention_mask.bool(), samples, strict=True):
            assert torch.equal(ids[mask], sample.ids[~sample.answer])
        with torch.no_grad():
            found = model(**inputs).logits[range(3), inputs.attention_mask.cumsum(1).argmax(1)]
        torch.testing.assert_close(found, expected, **CLOSE)

    tokens = model.generate(**inputs, max_new_tokens=4, do_sample=False)[:, inputs.input_ids.shape[1] :]
    replies = [reply.strip() for reply in processor.batch_decode(tokens, skip_special_tokens=True)]
    assert replies[::2] == [ours.ask(media[row], questions[row], max_new_tokens=4) for row in (0, 2)]
    torch.testing.assert_close(topofuse.load(folder, "cpu").logits(media[0], questions[0]), expected[0], **CLOSE)


@pytest.mark.slow
def test_a_second_turn_with_a_new_image_has_the_trainers_logits_and_gradient(vlm, exports):
    ours, folder = exports(vlm)
    model, processor = open_auto(folder)
    images = [*noise(1, (96, 64)), *noise(1, (64, 96), seed=1)]
    sample = conversation(ours.vlm.backbone, [("<image>Is it red?", "yes"), ("<image>Which?", "the cube")], images)
    chat = [user(images[0], "Is it red?"), {"role": "assistant", "content": "yes"}, user(images[1], "Which?")]
    chat.append({"role": "assistant", "content": "the cube"})
    inputs = processor.apply_chat_template(chat, return_assistant_tokens_mask=True, **AS_TENSORS)
    assert torch.equal(inputs.pop("assistant_masks")[0].bool(), sample.answer)
    in_two_steps = processor(text=processor.apply_chat_template(chat), images=images, return_tensors="pt")
    assert all(torch.equal(in_two_steps[key], inputs[key]) for key in inputs)

    trainers = load(folder.parent / "run")
    trainers.fusion.requires_grad_(True)
    expected, _ = trainers(trainers.collate([sample]))
    F.cross_entropy(expected, sample.ids[sample.answer]).backward()

    model.train().gradient_checkpointing_enable()
    output = model(**inputs, labels=inputs.input_ids.where(sample.answer, -100))
    output.loss.backward()
    torch.testing.assert_close(output.logits[0, :-1][sample.answer[1:]], expected, **CLOSE)
    for found, theirs in zip(model.model.fusion.parameters(), trainers.fusion.parameters(), strict=True):
        torch.testing.assert_close(found.grad, theirs.grad, **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize("encoder", ["vggt", "depth anything"])
def test_a_video_through_the_other_encoders(models, vggt, encoder, tmp_path):
    weights = vggt if encoder == "vggt" else tiny.save_depth_anything(tmp_path / "encoder")
    run = tuned_run(models["qwen3vl"], weights, tmp_path / "run")
    topofuse.hf.export(run, tmp_path / "merged")
    model, processor = open_auto(tmp_path / "merged")
    video = write_video(tmp_path / "room.mp4", 9)
    ours = topofuse.load(run, "cpu")
    as_url = "data:video/mp4;base64," + base64.b64encode(video.read_bytes()).decode()
    for source, frames in (({"path": str(video)}, None), ({"url": as_url}, 3)):
        chat = [{"role": "user", "content": [{"type": "video", **source}, {"type": "text", "text": "Which?"}]}]
        with torch.no_grad():
            output = model(**prompt(processor, chat, num_frames=frames), output_hidden_states=True)
        torch.testing.assert_close(output.logits[0, -1], ours.logits(video, "Which?", frames), **CLOSE)
        visual = prompt(processor, chat, num_frames=frames).input_ids == model.config.image_token_id
        expected = ours.visual_states(video, [1], frames)[1].flatten(0, 2)
        torch.testing.assert_close(output.hidden_states[2][visual], expected, **CLOSE)


def test_the_saved_template_has_the_system_turn_and_does_not_think(models, exports):
    _, folder = exports(models["qwen35"])
    processor = hf.AutoProcessor.from_pretrained(folder)
    turns = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\nIs?<|im_end|>\n"
    for writer in (processor, processor.tokenizer):
        for options, ending in (({}, "\n</think>\n\n"), ({"enable_thinking": True}, "")):
            text = writer.apply_chat_template([user("Is?")], tokenize=False, add_generation_prompt=True, **options)
            assert text == turns + "<|im_start|>assistant\n<think>\n" + ending
    assert checkpoint.find(folder).backbone.processor.chat_template == tiny.QWEN35_TEMPLATE


@pytest.mark.slow
def test_it_survives_saving_and_moving_and_tells_no_path(models, dinov2, tmp_path):
    private = tmp_path / "private folder"
    base = shutil.copytree(models["onevision"], private / "base")
    encoder = shutil.copytree(dinov2, private / "encoder")
    for path in (base / "config.json", base / "tokenizer_config.json", encoder / "config.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"_name_or_path": str(private)}))
    ours = load(tuned_run(base, encoder, private / "run"))
    ours.spec.trained_on = {"rooms": ["kitchen"]}
    ours.spec.writes_map = True
    topofuse.hf.export(save(ours, private / "again"), private / "merged")
    expected = topofuse.load(private / "run", "cpu").logits(noise(2), "Which?")

    model, processor = open_auto(private / "merged", trust_remote_code=True)
    model.save_pretrained(tmp_path / "saved")
    processor.save_pretrained(tmp_path / "processor")
    (private / "merged").rename(tmp_path / "moved")
    shutil.rmtree(private)
    assert not [path for path, content in contents(tmp_path).items() if b"private folder" in content]

    processor = hf.AutoProcessor.from_pretrained(tmp_path / "processor")
    for folder in (tmp_path / "saved", tmp_path / "moved"):
        assert [path.name for path in folder.rglob("*.py")] == ["fused.py"]
        model, own_processor = open_auto(folder)
        for each in (processor, own_processor):
            torch.testing.assert_close(first_logits(model, each, *noise(2), "Which?"), expected, **CLOSE)
        again = topofuse.load(folder, "cpu")
        torch.testing.assert_close(again.logits(noise(2), "Which?"), expected, **CLOSE)
        assert again.vlm.spec.writes_map and again.vlm.spec.trained_on == {"rooms": ["kitchen"]}


@pytest.mark.slow
def test_a_control_gets_no_true_geometry(smolvlm, dinov2, tmp_path):
    control = fuse(load(smolvlm), dinov2)
    control.spec.geometry_control = "other"
    run = save(control, tmp_path / "run")
    topofuse.hf.export(run, tmp_path / "merged")
    found = first_logits(*open_auto(tmp_path / "merged"), *noise(1), "Which?")
    blind, seeing = (topofuse.load(run, "cpu", geometry_control=c).logits(noise(1), "Which?") for c in ("zero", "none"))
    torch.testing.assert_close(found, blind, **CLOSE)
    assert not torch.allclose(found, seeing, atol=1e-2)
    assert checkpoint.find(tmp_path / "merged").geometry_control == "other"


@pytest.mark.slow
def test_a_small_update_keeps_float32_which_auto_then_respects(smolvlm, dinov2, tmp_path, capsys):
    model = fuse(load(smolvlm), dinov2)
    run = save(model, tmp_path / "bare")
    model.add_lora([3], 2, 2, 0.0)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=1e-4)
    for name, folder, dtype in (("a", run, "bfloat16"), ("b", save(model, tmp_path / "adapted"), "float32")):
        topofuse.hf.export(folder, tmp_path / name, dtype="bfloat16")
        theirs, processor = open_auto(tmp_path / name)
        assert {parameter.dtype for parameter in theirs.parameters()} == {getattr(torch, dtype)}
        assert first_logits(theirs, processor, *noise(1), "Which?").isfinite().all()
        spec = checkpoint.find(tmp_path / name)
        assert checkpoint.settle_dtype(spec, "auto") == dtype.replace("bfloat16", "auto")
    checkpoint.load(spec, CPU, "bfloat16")
    assert "may round away" in capsys.readouterr().err
    open_auto(tmp_path / "b", dtype=torch.bfloat16)
    assert "give dtype=torch.float32" in capsys.readouterr().err


def test_what_it_cannot_do_as_trained_is_refused(smolvlm, exports):
    model, processor = open_auto(exports(smolvlm)[1])
    chat = [user(*noise(1), "Which?")]
    inputs = prompt(processor, chat)
    ids = inputs.input_ids
    stock_pixels = hf.AutoProcessor.from_pretrained(smolvlm).image_processor(noise(1), return_tensors="pt")
    with torch.no_grad():
        cache = model.generate(**inputs, max_new_tokens=1, return_dict_in_generate=True)
    name = "cache" if "cache" in cache else "past_key_values"  # renamed after transformers 5.17
    cache = {name: cache[name]}
    for call, message in [
        (lambda: model(input_ids=ids), "64 image tokens, and its images in pixel_values fill 0"),
        (lambda: model(input_ids=ids[:, :2], pixel_values=inputs.pixel_values), "more samples"),
        (lambda: model(input_ids=ids, pixel_values=stock_pixels.pixel_values), "own processor"),
        (lambda: model(inputs_embeds=model.get_input_embeddings()(ids)), "no inputs_embeds"),
        (lambda: model(input_ids=ids, pixel_values=inputs.pixel_values, **cache), "new cache"),
        (lambda: prompt(processor, chat, do_image_splitting=True), "no do_image_splitting"),
        (lambda: hf.AutoProcessor.from_pretrained(exports(smolvlm)[1], max_pixels=3136), "no max_pixels"),
        (lambda: hf.AutoProcessor.from_pretrained(exports(smolvlm)[1], size={"longest_edge": 32}), "no size"),
        (lambda: prompt(processor, [{"role": "user", "content": [{"type": "video", "video": []}]}]), "no frames"),
        (lambda: prompt(processor, chat, truncation=True, max_length=20), "cuts into"),
        (lambda: processor(text="Which?", images=noise(1)), "0 image placeholders for 1"),
        (lambda: type(model)(model.config), "from_pretrained"),
        (lambda: topofuse.hf.export(smolvlm, exports(smolvlm)[1]), "exists"),
    ]:
        with pytest.raises(UserError, match=message):
            call()


@pytest.mark.slow
def test_a_missing_tensor_of_the_operator_is_refused(smolvlm, exports, tmp_path):
    folder = shutil.copytree(exports(smolvlm)[1], tmp_path / "merged")
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.fusion.mergers.1.norm"]
    save_file(tensors, folder / "model.safetensors")
    for opening in (open_auto, load):
        with pytest.raises(UserError, match=r"missing tensors model\.fusion\.mergers\.1\.norm"):
            opening(folder)


# --- generate, pipeline and peft ---


@pytest.mark.slow
def test_sampled_sequences_have_the_forward_passs_logits_and_share_one_encoding(vlm, exports, encoder_calls):
    model, processor = open_auto(exports(vlm)[1])
    chats = [[user(*noise(2), "Which?")], [user("Is?")], [user(*noise(1, seed=1), "Is the red cube closer?")]]
    padded = dict(padding=True, padding_side="left")
    options = dict(max_new_tokens=3, min_new_tokens=3, suppress_tokens=[model.config.image_token_id], do_sample=True)
    torch.manual_seed(0)
    with torch.inference_mode():
        output = model.generate(
            **prompt(processor, chats, **padded), num_return_sequences=2, output_logits=True,
            return_dict_in_generate=True, **options,
        )  # fmt: skip
    assert not torch.equal(output.sequences[0], output.sequences[1])

    inputs = prompt(processor, [chat for chat in chats for _ in range(2)], **padded)
    mask = F.pad(inputs.attention_mask, (0, 3), value=1)
    whole = model(input_ids=output.sequences.clone(), attention_mask=mask, pixel_values=inputs.pixel_values).logits
    torch.testing.assert_close(torch.stack(output.logits, 1), whole[:, -4:-1], **CLOSE)
    assert len(encoder_calls) == 2

    options |= dict(do_sample=False, output_logits=True, return_dict_in_generate=True)
    dynamic, static = (model.generate(**inputs, cache_implementation=kind, **options) for kind in (None, "static"))
    torch.testing.assert_close(static.logits, dynamic.logits, **CLOSE)


@pytest.mark.slow
def test_text_may_follow_in_the_cache_of_a_turn_with_images(models, exports):
    model, processor = open_auto(exports(models["qwen25"])[1])
    inputs = prompt(processor, [user(*noise(2), "Which?")])
    with torch.no_grad():
        expected = model(**inputs).logits[:, -2:]
        output = model(input_ids=inputs.input_ids[:, :-2], pixel_values=inputs.pixel_values, use_cache=True)
        name = "cache" if "cache" in output else "past_key_values"
        found = model(input_ids=inputs.input_ids[:, -2:], **{name: output[name]}).logits
    torch.testing.assert_close(found, expected, **CLOSE)


@pytest.mark.slow
def test_pipeline_answers_as_ask_does(smolvlm, exports, tmp_path):
    ours, folder = exports(smolvlm)
    noise(1)[0].convert("RGBA").rotate(20).save(tmp_path / "a.png")  # its corners are transparent
    pipe = hf.pipeline("image-text-to-text", str(folder), device="cpu")
    (reply,) = pipe(text=[user(tmp_path / "a.png", "Which?")], max_new_tokens=4, return_full_text=False)
    assert reply["generated_text"].strip() == ours.ask(tmp_path / "a.png", "Which?", max_new_tokens=4)


@pytest.mark.slow
@pytest.mark.parametrize("saved", ["fusion", "mergers.1"])
def test_peft_trains_the_mergers_and_brings_them_back(models, exports, saved, tmp_path):
    _, folder = exports(models["qwen35"])
    model, processor = open_auto(folder)
    question = (*noise(1), "Which?")
    before = first_logits(model, processor, *question)
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=[saved]))
    inputs = prompt(processor, [user(*question)])
    tuned(**inputs, labels=inputs.input_ids).loss.backward()
    for name, parameter in tuned.named_parameters():
        if "modules_to_save" in name:
            parameter.data -= 0.1 * parameter.grad.sign()
    after = first_logits(tuned, processor, *question)
    assert not torch.allclose(after, before, atol=1e-2)
    with tuned.disable_adapter():
        torch.testing.assert_close(first_logits(tuned, processor, *question), before, **CLOSE)

    tuned.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(open_auto(folder)[0], tmp_path / "adapter")
    torch.testing.assert_close(first_logits(again, processor, *question), after, **CLOSE)
    with pytest.raises(UserError, match="fusion"):  # and not without them, in silence
        load(tmp_path / "adapter")
    again.merge_and_unload().save_pretrained(tmp_path / "merged")
    torch.testing.assert_close(topofuse.load(tmp_path / "merged", "cpu").logits(noise(1), "Which?"), after, **CLOSE)


# --- Where a folder comes from, and whose code runs ---


@pytest.mark.slow
def test_both_trainers_merge_a_fused_model_and_take_it_as_theirs(smolvlm, dinov2, tmp_path):
    scenes = dict(scenes=3, frames=2, size=112, trajectories=1, questions=2, depth=True, workers=1)
    data = script("render_scenes", out=tmp_path / "data", **scenes)
    flags = SHORT | dict(data=data, merge=True)
    first = script("train_fusion", model=smolvlm, geometry=dinov2, merger_width=8, out=tmp_path / "first", **flags)
    flags |= dict(model=first / "merged")
    script("train_fusion", dry_run=True, out=tmp_path / "dry", **flags)
    second = script("train_dirichlet", no_basis=True, lora_layers="3-5", eval_every=0, out=tmp_path / "two", **flags)
    for run in (first, second):
        expected = topofuse.load(run, "cpu").logits(noise(2), "Which?")
        torch.testing.assert_close(first_logits(*open_auto(run / "merged"), *noise(2), "Which?"), expected, **CLOSE)
        assert checkpoint.find(run / "merged").trained_on == checkpoint.find(run).trained_on != {}
        assert "trust_remote_code=True" in (run / "merged/README.md").read_text()

    with pytest.raises(UserError, match="true depth"):
        script("train_fusion", geometry="depth", out=tmp_path / "depth", **flags | dict(model=smolvlm))
    assert not (tmp_path / "depth").exists()


OWN_OPERATOR = """
import torch
from topofuse.fusion import Fusion
from topofuse.geometry import Dinov2


class Darker(Dinov2):
    mean = (0.9, 0.9, 0.9)


class Scaled(Fusion):
    def __init__(self, geometry_width, decoder_width, pairs):
        super().__init__(pairs)
        self.out = torch.nn.Linear(geometry_width, decoder_width)
        self.register_buffer("scale", torch.linspace(1, 3, decoder_width), persistent=False)

    def forward(self, layer, hidden, visual, geometry):
        rows = torch.cat([each.tokens[:, each.skip :: 4].flatten(0, 1) for each in geometry[1]])
        return hidden.masked_scatter(visual[..., None], hidden[visual] + self.scale * self.out(rows))
"""


@pytest.mark.slow
def test_own_classes_run_only_when_trusted_and_only_as_they_were(smolvlm, dinov2, tmp_path):
    file = tmp_path / "scaled.py"
    file.write_text(OWN_OPERATOR)
    model = load(smolvlm)
    model.add_fusion(find_encoder(str(dinov2), [file]), code.subclasses(Fusion, [file])[0](12, 32, [(1, 0)]))
    run = save(model, tmp_path / "run")
    expected = topofuse.load(run, "cpu", code=file).logits(noise(1), "Which?")
    topofuse.hf.export(run, tmp_path / "merged", code=file)
    file.unlink()

    open_auto(tmp_path / "merged", trust_remote_code=True)[0].save_pretrained(tmp_path / "saved")
    folder = tmp_path / "saved"
    found = first_logits(*open_auto(folder, trust_remote_code=True), *noise(1), "Which?")
    torch.testing.assert_close(found, expected, **CLOSE)
    copied = folder / "code/scaled.py"
    torch.testing.assert_close(topofuse.load(folder, "cpu", code=copied).logits(noise(1), "Which?"), expected, **CLOSE)

    for edit, message in ((("(1, 3,", "(1, 4,"), "operator Scaled"), (("0.9", "0.1"), "encoder Darker")):
        copied.write_text(OWN_OPERATOR.replace(*edit))
        with pytest.raises(UserError, match=f"{message} .* something else"):
            open_auto(folder, trust_remote_code=True)
    (folder / "fused.py").write_text("raise SystemExit")
    copied.write_text("raise SystemExit")
    for opening, advice in ((open_auto, "trust_remote_code=True"), (load, "give --code")):
        with pytest.raises(UserError, match=advice):
            opening(folder)


IN_A_NEW_PROGRAM = """
import sys, transformers as hf
for auto in (hf.AutoModelForImageTextToText, hf.AutoProcessor):
    try:
        auto.from_pretrained(sys.argv[1], trust_remote_code=False)
    except ValueError:
        print("refused")
print(type(hf.AutoModelForImageTextToText.from_pretrained(sys.argv[1], trust_remote_code=True)).__name__)
"""


class HubWithGaps(Hub):
    """transformers also asks for files that a model need not have."""

    def do_GET(self):
        path = urlsplit(self.path).path
        is_absent = "/resolve/" in path and unquote(path).split("/", 5)[5] not in self.server.files
        if not (is_absent or "additional_chat_templates" in path):
            return super().do_GET()
        self.send_response(404)
        for name, value in {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": self.COMMIT, "Content-Length": 0}.items():
            self.send_header(name, value)
        self.end_headers()

    do_HEAD = do_GET


@pytest.mark.slow
def test_without_the_import_it_opens_only_with_remote_code_also_by_hub_id(smolvlm, exports, tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), HubWithGaps) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        server.files = {path.as_posix(): content for path, content in contents(exports(smolvlm)[1]).items()}
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_DISABLE_XET", "1")
        for variable in ("HF_HOME", "HF_HUB_CACHE", "HF_MODULES_CACHE"):
            monkeypatch.setenv(variable, str(tmp_path / variable))
        said = python("-c", IN_A_NEW_PROGRAM, "me/fused").stdout.split()
        server.shutdown()
    assert said == ["refused", "refused", "FusedIdefics3ForConditionalGeneration"]


@pytest.mark.slow
def test_a_checkpoint_in_spatialstacks_layout_is_exported(models, vggt, tmp_path):
    folder, expected = write(tmp_path / "released", models["qwen35"], vggt)
    topofuse.hf.export(folder, tmp_path / "merged")
    shutil.rmtree(folder)
    sample = conversation(expected.backbone, [("<image>Which?", "yes")], noise(1))
    found = first_logits(*open_auto(tmp_path / "merged"), *noise(1), "Which?")
    torch.testing.assert_close(found, logits(expected, sample)[0], **CLOSE)
    assert all(key.startswith("aggregator.") for key in load_file(tmp_path / "merged/geometry/model.safetensors"))
