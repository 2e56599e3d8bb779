"""Run a recording's steps on a GPU, and print it with their peaks: ``record_commands.py FILE``.

The steps are written here as a user would write them, with none of the package's code. A sharded
step is rank 0 of PyTorch's fake process group, which allocates as a real rank does.
"""

import json
import multiprocessing
import sys
from pathlib import Path

import peft
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore


def build(config: dict, options: dict, device: str) -> torch.nn.Module:
    auto = transformers.AutoModelForCausalLM
    if options.get("images"):
        auto = transformers.AutoModelForImageTextToText
    with torch.device(device):
        model = auto.from_config(transformers.AutoConfig.for_model(**config))
    layers = transformers.modeling_layers.GradientCheckpointingLayer
    blocks = [module for module in model.modules() if isinstance(module, layers)]
    if options.get("checkpointing"):
        model.gradient_checkpointing_enable()
    if rank := options.get("lora"):
        model = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))
    shards, splits = options.get("fsdp", 1), options.get("tensor_parallel", 1)
    if shards * splits == 1:
        return model
    dist.init_process_group("fake", rank=0, world_size=shards * splits, store=FakeStore())
    mesh = dist.init_device_mesh(device, (shards, splits), mesh_dim_names=("dp", "tp"))
    for block in blocks if splits > 1 else ():
        plan = {
            name: RowwiseParallel() if name.endswith(("o_proj", "down_proj")) else ColwiseParallel()
            for name, module in block.named_modules()
            if isinstance(module, torch.nn.Linear)
        }
        parallelize_module(block, mesh["tp"], plan, src_data_rank=None)
    for module in [*blocks, model] if shards > 1 else ():
        fully_shard(module, mesh=mesh["dp"])
    return model


def inputs_for(model: torch.nn.Module, options: dict, device: str) -> dict[str, torch.Tensor]:
    batch, inputs = options.get("batch", 1), {}
    tokens = torch.randint(5, 1000, (batch, options["tokens"]), device=device)
    if images := options.get("images"):
        side = model.config.vision_config.image_size
        inputs["pixel_values"] = torch.randn(batch * images, 3, side, side).to(device, model.dtype)
        each = [5, *[model.config.image_token_id] * model.config.image_seq_length]
        tokens = torch.cat([torch.tensor([each * images] * batch, device=device), tokens], dim=1)
    return inputs | {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def run(model: torch.nn.Module, options: dict, device: str) -> None:
    inputs = inputs_for(model, options, device)
    if options["mode"] == "generate":
        model.eval().generate(
            **inputs, max_new_tokens=options["new_tokens"], eos_token_id=None, synced_gpus=False
        )
        return
    groups: dict[object, list] = {}
    for parameter in model.train().parameters():
        if parameter.requires_grad:
            groups.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    fused = options.get("optimizer") == "adamw-fused"
    optimizer = torch.optim.AdamW([{"params": g} for g in groups.values()], fused=fused or None)
    for _ in range(2):  # The second step starts with Adam's state.
        with torch.autocast(device, torch.bfloat16, enabled="autocast" in options):
            loss = model(**inputs, labels=inputs["input_ids"], use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def real_peak(step: dict) -> dict:
    model = build(step["config"], step["options"], "cuda")
    torch.cuda.empty_cache()  # Other steps share the GPU.
    torch.cuda.reset_peak_memory_stats()
    run(model, step["options"], "cuda")
    print(step["options"], torch.cuda.max_memory_allocated(), file=sys.stderr)
    return step | {"peak_bytes": torch.cuda.max_memory_allocated()}


def main() -> None:
    steps = json.loads(Path(sys.argv[1]).read_text())["steps"]
    # Each step has a new process, so none inherits the workspaces of another.
    with multiprocessing.get_context("fork").Pool(5, maxtasksperchild=1) as pool:
        recorded = pool.map(real_peak, steps.values(), chunksize=1)
    recording = {
        "device": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "steps": dict(zip(steps, recorded, strict=True)),
    }
    print(json.dumps(recording, indent=1))


if __name__ == "__main__":
    main()
