"""Libraries that are handed a fused model give what they give for an unfused twin, by replays."""

import copy
import inspect
import io
import pickle
import subprocess
import sys

import pytest
import torch
import transformers
from reported import replays
from support import DEVICES
from tiny_models import CLASSES, TIMESTEPS, VOCABULARY, batch_for, library, tiny_model
from twins import (
    WARM_CALLS,
    assert_gradients_match,
    assert_matches,
    generator_states,
    gradients,
    seed,
    twins,
)

import dvm_graph_fusion as dvm

pytestmark = pytest.mark.slow


def check(use, fused, eager, times=WARM_CALLS + 1, device="cpu"):
    """Each seeded use gives the same for both, and the last has replays."""
    for number in range(times):
        results = []
        for model in (eager, fused):
            dvm.report(clear=True)
            seed(number)
            results.append((use(model), generator_states(device)))
        assert_matches(results[1], results[0], f"use {number}")
    assert replays(), dvm.report()


@torch.no_grad()
def logits(model):
    return model(**batch_for("llama"), use_cache=False).logits


def check_training(fused, eager):
    def step(model):
        model.zero_grad()
        loss = model(**batch_for("llama", training=True), use_cache=False).loss
        loss.backward()
        if model is fused:
            assert_gradients_match(gradients(fused), gradients(eager))
        return loss

    check(step, fused.train(), eager.train())


SEARCHES = {
    "greedy": {"do_sample": False},
    "sampling": {"do_sample": True, "top_k": 20, "temperature": 0.8},
    "beams": {"do_sample": False, "num_beams": 2},
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("cache", [None, "static"], ids=["default", "static"])
@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("name", ["llama", "bart"])
def test_generate(name, search, cache, device):
    def generate(model):
        batch = batch_for(name, device)
        left_padded = {key: batch[key].flip(1) for key in ("input_ids", "attention_mask")}
        output = model.generate(
            **left_padded,
            **SEARCHES[search],
            cache_implementation=cache,
            disable_compile=True,  # On a GPU, a static cache would bring in torch.compile.
            min_new_tokens=WARM_CALLS,
            max_new_tokens=WARM_CALLS,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return output.sequences, output.logits, output.past_key_values

    check(generate, *twins(tiny_model(name, device)), times=3, device=device)


def trained(model, folder, **options):
    """The logged losses, the evaluation's loss, and how far each parameter moved."""
    seed(0)
    batches = [batch_for("gpt2", training=True) for _ in range(8)]
    rows = [{key: x[row] for key, x in batch.items()} for batch in batches for row in (1, 2)]
    # Trainer drops the columns that forward's signature does not name.
    rows = [row | {"unused": "text"} for row in rows]
    before = copy.deepcopy(dict(model.named_parameters()))
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=WARM_CALLS + 2,
        per_device_train_batch_size=4,
        optim="sgd",  # Adam would scale the rounding errors of a zero gradient up to whole steps.
        learning_rate=0.1,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        **options,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    replayed = replays()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    losses.append(trainer.evaluate()["eval_loss"])
    moves = {name: parameter - before[name] for name, parameter in model.named_parameters()}
    return torch.tensor(losses), moves, replayed


@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_accumulation_steps": 2}, {"gradient_checkpointing": True}],
    ids=["plain", "accumulation", "checkpointing"],
)
def test_trainer(options, tmp_path):
    library("accelerate")
    fused, eager = twins(tiny_model("gpt2"))
    expected_losses, expected_moves, _ = trained(eager, tmp_path, **options)
    losses, moves, replayed = trained(fused, tmp_path, **options)
    assert_matches(losses, expected_losses)
    assert_gradients_match(moves, expected_moves)
    assert replayed or "gradient_checkpointing" in options, dvm.report()


def with_adapters(model):
    """Two LoRA adapters, both of which change the output."""
    peft = library("peft")
    config = {"target_modules": ["q_proj", "v_proj"], "lora_dropout": 0.1, "task_type": "CAUSAL_LM"}
    seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **config))
    model.add_adapter("other", peft.LoraConfig(r=4, init_lora_weights=False, **config))
    return model.eval()


@pytest.fixture(params=["before fuse", "after fuse"])
def adapted(request):
    if request.param == "before fuse":
        return twins(with_adapters(tiny_model("llama")))
    fused, eager = twins(tiny_model("llama"))
    check(logits, fused, eager)
    return with_adapters(fused), with_adapters(eager)


def test_lora_trains(adapted):
    check_training(*adapted)


def test_lora_adapters_are_switched(adapted):
    def without_adapters(model):
        with model.disable_adapter():
            return logits(model)

    for adapter in ("default", "other"):
        for model in adapted:
            model.set_adapter(adapter)
        check(logits, *adapted)
    check(without_adapters, *adapted)
    check(logits, *adapted)


def test_lora_is_merged_and_unmerged(adapted):
    check(logits, *adapted)
    for change in ("merge_adapter", "unmerge_adapter"):
        for model in adapted:
            getattr(model, change)()
        check(logits, *adapted)
    fused, eager = (model.merge_and_unload() for model in adapted)
    # If it was peft's wrapper that was fused, the model that comes out of it need not be.
    check(logits, dvm.fuse(fused), eager)


def test_a_diffusers_pipeline():
    diffusers = library("diffusers")
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4).eval()

    def draw(unet):
        scheduler = diffusers.DDIMScheduler(TIMESTEPS, steps_offset=1, clip_sample=False)
        absent = dict.fromkeys(["text_encoder", "tokenizer", "safety_checker", "feature_extractor"])
        pipeline = diffusers.StableDiffusionPipeline(
            vae=vae, unet=unet, scheduler=scheduler, requires_safety_checker=False, **absent
        )
        prompt, negative = torch.randn(2, 1, 6, 32)
        return pipeline.to("cpu")(
            prompt_embeds=prompt,
            negative_prompt_embeds=negative,
            num_inference_steps=5,
            guidance_scale=2.0,
            output_type="pt",
        ).images

    check(draw, *twins(tiny_model("unet")), times=2)


def test_a_diffusers_scheduler_loop():
    @torch.no_grad()
    def denoise(model):
        scheduler = library("diffusers").DDPMScheduler(TIMESTEPS)
        scheduler.set_timesteps(5)
        latents, classes = torch.randn(2, 4, 8, 8), torch.randint(CLASSES, (2,))
        for time in scheduler.timesteps:
            noise = model(latents, time.expand(2), classes).sample
            latents = scheduler.step(noise, time, latents).prev_sample
        return latents

    check(denoise, *twins(tiny_model("dit")), times=2)


@pytest.mark.parametrize("part", ["whole", "transformer"])
def test_sentence_transformers_encode(part, tmp_path):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(5, VOCABULARY))]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(tmp_path)
    transformers.BertModel(tiny_model("bert").config).save_pretrained(tmp_path)
    eager = library("sentence_transformers").SentenceTransformer(
        str(tmp_path), device="cpu", local_files_only=True
    )
    fused = copy.deepcopy(eager)
    dvm.fuse(fused if part == "whole" else fused[0].auto_model)

    def encode(model):
        numbers = [torch.randint(5, VOCABULARY, (length,)).tolist() for length in (7, 3, 5)]
        sentences = [" ".join(map(str, row)) for row in numbers]
        return model.encode(sentences, convert_to_tensor=True, normalize_embeddings=True)

    check(encode, fused, eager)


@pytest.fixture
def warm():
    fused, eager = twins(tiny_model("llama"))
    check(logits, fused, eager)
    return fused, eager


def assert_is_unfused(model, eager):
    dvm.report(clear=True)
    assert type(model) is type(eager)
    assert list(map(type, model.modules())) == list(map(type, eager.modules()))
    for number in range(3):
        seed(number)
        expected = logits(eager)
        seed(number)
        assert torch.equal(logits(model), expected)
    assert not replays()


def test_the_model_looks_as_before(warm):
    fused, eager = warm
    assert isinstance(fused, type(eager))
    assert repr(fused) == repr(eager)
    assert inspect.signature(fused.forward) == inspect.signature(eager.forward)
    assert list(fused.state_dict()) == list(eager.state_dict())
    torch.testing.assert_close(fused.state_dict(), eager.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("assign", [False, True], ids=["copied", "assigned"])
def test_load_state_dict(warm, assign):
    state = tiny_model("llama").state_dict()
    for model in warm:
        model.load_state_dict(copy.deepcopy(state), assign=assign)
    check(logits, *warm)


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def pickled(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled, saved_and_loaded])
def test_a_copy_is_an_ordinary_model(warm, duplicate):
    fused, eager = warm
    other = duplicate(fused)
    check(logits, fused, eager, times=3)
    torch.nn.init.zeros_(fused.lm_head.weight)
    assert_is_unfused(other, eager)


def test_unfuse_leaves_an_ordinary_model(warm):
    fused, eager = warm
    dvm.unfuse(fused)
    assert_is_unfused(fused, eager)


WITHOUT_DVM = """
import sys, torch
sys.modules["dvm_graph_fusion"] = None
model, batch, expected = torch.load(sys.argv[1], weights_only=False)
torch.testing.assert_close(model(**batch).logits, expected)
"""


def test_a_pickle_loads_without_dvm(warm, tmp_path):
    fused, eager = warm
    batch = batch_for("llama")
    torch.save((fused, batch, eager(**batch).logits.detach()), tmp_path / "model.pt")
    subprocess.run([sys.executable, "-c", WITHOUT_DVM, tmp_path / "model.pt"], check=True)


@pytest.mark.parametrize(
    "to", [torch.float64, pytest.param("cuda", marks=pytest.mark.gpu)], ids=str
)
def test_to_and_back(warm, to):
    @torch.no_grad()
    def moved_logits(model):
        return model(**batch_for("llama", model.device), use_cache=False).logits

    assert all(model.to(to) is model for model in warm)
    check(moved_logits, *warm)
    check(logits, *(model.to("cpu", torch.float32) for model in warm))


def test_save_pretrained_writes_the_same_files(warm, tmp_path):
    def files(model, folder):
        model.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    fused, eager = warm
    assert files(fused, tmp_path / "fused") == files(eager, tmp_path / "eager")
    check(logits, fused, eager, times=3)


def test_each_step_with_a_static_cache_is_replayed_whole():
    model = dvm.fuse(tiny_model("llama").eval())
    ids, lengths = torch.randint(3, 99, (1, 6)), {"max_new_tokens": 20, "min_new_tokens": 20}
    for _ in range(2):
        dvm.report(clear=True)
        model.generate(ids, cache_implementation="static", **lengths)
    (root,) = [one for one in dvm.report().callables if one.name == type(model).__name__]
    assert (root.calls, root.replayed) == (20, 19), root.reasons
