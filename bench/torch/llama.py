"""Time a bf16 Llama under torch.compile and CUDA graphs, and write what `llama-bench` needs.

FOLDER receives a model with seeded weights, as transformers saves it, and `reference.safetensors`.
That holds `tokens` of [32, 513], and transformers' logits after the 512th and the 513th of each
row, computed in f64 and in bf16. `peer.jsonl` receives the times.
"""

import argparse
import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch._inductor.config
from common import Measurement, median_ms, relative_error
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional
from torch.utils.hooks import RemovableHandle
from transformers import LlamaConfig, LlamaForCausalLM

LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
# Layers, width, heads, key heads, inner width, vocabulary, and the rotary embedding.
MODELS = {
    "SmolLM2-135M": (30, 576, 9, 3, 1536, 49152, {"rope_type": "default", "rope_theta": 1e5}),
    "Llama-3.2-1B": (16, 2048, 32, 8, 8192, 128256, LLAMA_3_ROPE),
}
BATCH, PROMPT, CAPACITY, DIMENSION, EPSILON = 32, 512, 640, 64, 1e-5


class Layer(NamedTuple):
    """A layer's weights, with Q, K and V fused, and the gate with the up projection."""

    attention_norm: Tensor
    qkv: Tensor
    output: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor


class Place(NamedTuple):
    """Where a step's tokens stand."""

    positions: Tensor
    cos: Tensor
    sin: Tensor
    mask: Tensor


def build(name: str) -> LlamaForCausalLM:
    """Draw a model's weights from the seed."""
    layers, width, heads, key_heads, inner_width, vocabulary, rope = MODELS[name]
    config = LlamaConfig.from_dict(
        {
            "num_hidden_layers": layers,
            "hidden_size": width,
            "num_attention_heads": heads,
            "num_key_value_heads": key_heads,
            "intermediate_size": inner_width,
            "vocab_size": vocabulary,
            "rope_parameters": rope,
            "rms_norm_eps": EPSILON,
            "max_position_embeddings": 131072,
            "tie_word_embeddings": True,
        }
    )
    with torch.device("cuda"):
        model = LlamaForCausalLM(config)
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.uniform_(0.5, 1.5)
    return model


def store_as(model: LlamaForCausalLM, dtype: torch.dtype) -> None:
    """Convert the weights, and leave the rotary frequencies in f32."""
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)


def use_exact_angles(model: LlamaForCausalLM) -> RemovableHandle:
    """Compute the rotary angles in f64. In f32, those of position 512 are off by 3e-5."""
    rotary = model.model.rotary_emb
    given = rotary.get_buffer("inv_freq").double()
    pairs = torch.arange(0, DIMENSION, 2, dtype=torch.float64, device="cuda")
    plain = model.config.rope_parameters["rope_theta"] ** (-pairs / DIMENSION)
    # The frequencies that transformers has scaled are too low for their rounding to matter.
    frequencies = torch.where(torch.isclose(given, plain, rtol=1e-5, atol=0), plain, given)
    angles = torch.arange(PROMPT + 1, device="cuda")[None, :, None] * frequencies.repeat(2)
    return rotary.register_forward_hook(lambda *_: (angles.cos(), angles.sin()))


def fuse(model: LlamaForCausalLM) -> list[Layer]:
    """Gather each layer's weights."""
    weights = model.state_dict()

    def layer(index: int) -> Layer:
        def join(*names: str) -> Tensor:
            return torch.cat([weights[f"model.layers.{index}.{name}.weight"] for name in names])

        return Layer(
            join("input_layernorm"),
            join("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            join("self_attn.o_proj"),
            join("post_attention_layernorm"),
            join("mlp.gate_proj", "mlp.up_proj"),
            join("mlp.down_proj"),
        )

    return [layer(index) for index in range(model.config.num_hidden_layers)]


def normed_product(x: Tensor, norm: Tensor, weight: Tensor) -> Tensor:
    """Apply RMSNorm, then a linear layer."""
    return functional.linear(functional.rms_norm(x, norm.shape, norm, EPSILON), weight)


def rotate(x: Tensor, place: Place) -> Tensor:
    """Apply the rotary embedding, in f32."""
    first, second = x.float().chunk(2, -1)
    turned = [first * place.cos - second * place.sin, second * place.cos + first * place.sin]
    return torch.cat(turned, -1).to(x.dtype)


def run_layer(x: Tensor, layer: Layer, keys: Tensor, values: Tensor, place: Place) -> Tensor:
    """Run one layer on [batch, tokens, width], and append to its cache."""
    (batch, tokens, width), key_heads = x.shape, keys.shape[1]
    packed = normed_product(x, layer.attention_norm, layer.qkv)
    packed = packed.view(batch, tokens, -1, DIMENSION).transpose(1, 2)
    q, k, v = packed.split([width // DIMENSION, key_heads, key_heads], 1)
    q, k = rotate(q, place), rotate(k, place)
    keys[:, :, place.positions], values[:, :, place.positions] = k, v
    attend = functional.scaled_dot_product_attention
    if tokens == 1:
        # A group's heads become the rows of one, which is PyTorch's fastest way to decode.
        seen = attend(q.reshape(batch, key_heads, -1, DIMENSION), keys, values, place.mask)
    else:
        seen = attend(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)
    x = x + functional.linear(seen.reshape(x.shape), layer.output)
    gate, up = normed_product(x, layer.mlp_norm, layer.gate_up).chunk(2, -1)
    return x + functional.linear(functional.silu(gate) * up, layer.down)


def run_head(x: Tensor, norm: Tensor, embedding: Tensor) -> Tensor:
    """Choose each row's next token."""
    return normed_product(x[:, -1], norm, embedding).argmax(-1)


def capture(
    model: LlamaForCausalLM, tokens: Tensor, start: int, history: list[tuple[Tensor, Tensor]]
) -> tuple[Callable[[], None], Callable[[], Tensor]]:
    """Capture a step of `tokens` from position `start`. Return its replay, and its logits."""
    (batch, count), layers = tokens.shape, fuse(model)
    embedding, norm = model.model.embed_tokens.weight, model.model.norm.weight
    caches = [
        [functional.pad(past[:batch, :, :start], (0, 0, 0, CAPACITY - start)) for past in pair]
        for pair in history
    ]
    positions = torch.arange(start, start + count, device="cuda")
    angles = positions[:, None] * model.model.rotary_emb.get_buffer("inv_freq")
    mask = torch.where(torch.arange(CAPACITY, device="cuda") <= start, 0.0, -1e9)
    place = Place(positions, angles.cos(), angles.sin(), mask.bfloat16().view(1, 1, 1, -1))

    layer_kernels, head_kernels = (
        torch.compile(run, dynamic=False) for run in (run_layer, run_head)
    )

    def step() -> Tensor:
        x = embedding[tokens]
        for layer, (keys, values) in zip(layers, caches, strict=True):
            x = layer_kernels(x, layer, keys, values, place)
        head_kernels(x, norm, embedding)
        return x

    for _ in range(2):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    # The second closure also keeps alive the memory that the graph uses.
    return graph.replay, lambda: normed_product(step()[:, -1], norm, embedding)


def main() -> None:
    """Write the model and the reference, then time decode and prefill."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--untimed", action="store_true", help="only write the reference")
    arguments = parser.parse_args()
    folder: Path = arguments.folder

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch._inductor.config.coordinate_descent_tuning = True
    model = build(arguments.model)
    store_as(model, torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="1GB")
    tokens = torch.randint(model.config.vocab_size, (BATCH, PROMPT + 1), device="cuda")
    rounded = model(tokens, logits_to_keep=2, use_cache=True)
    store_as(model, torch.float64)
    with use_exact_angles(model):
        exact = model(tokens, logits_to_keep=2, use_cache=False).logits
    store_as(model, torch.bfloat16)
    logits = {"logits.f64": exact.float(), "logits.bf16": rounded.logits.float()}
    save_file({"tokens": tokens.int(), **logits}, folder / "reference.safetensors")

    history = [(layer.keys, layer.values) for layer in rounded.past_key_values.layers]
    steps = {
        "decode, batch 1": (tokens[:1, PROMPT:], PROMPT, exact[:1, 1]),
        f"decode, batch {BATCH}": (tokens[:, PROMPT:], PROMPT, exact[:, 1]),
        f"prefill {PROMPT}": (tokens[:1, :PROMPT], 0, exact[:1, 0]),
    }
    with (folder / "peer.jsonl").open("w") as file, contextlib.redirect_stdout(file):
        for case, (given, start, expected) in {} if arguments.untimed else steps.items():
            replay, run = capture(model, given.contiguous(), start, history)
            error = relative_error(run(), expected)
            Measurement(case, "torch.compile", median_ms(replay), error).print(as_json=True)


if __name__ == "__main__":
    main()
