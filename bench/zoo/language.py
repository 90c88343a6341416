"""Text encoders, decoders with their caches, and speech, from transformers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .architecture import Architecture, Inputs, configured, register

WORDS, WIDTH, HEADS, LAYERS = 99, 32, 4, 2
TOKENS = {0: "batch", 1: "length"}
SMALL = {
    "vocab_size": WORDS,
    "hidden_size": WIDTH,
    "num_attention_heads": HEADS,
    "num_hidden_layers": LAYERS,
    "intermediate_size": 48,
    "max_position_embeddings": 64,
    "pad_token_id": 1,
}
T5 = {"vocab_size": WORDS, "d_model": WIDTH, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}


def sentences(batch: int, length: int) -> Inputs:
    """All rows but the first end in padding."""
    mask = (torch.arange(length) < length - 2 * torch.arange(batch)[:, None]).long()
    return {"ids": torch.where(mask > 0, torch.randint(3, WORDS, mask.shape), 1), "mask": mask}


def encoder(name: str, model: str = "AutoModel", **settings: Any) -> Architecture:
    return Architecture(
        configured(name, model, **settings),
        lambda model, ids, mask: model(input_ids=ids, attention_mask=mask)[0],
        [sentences(2, 11), sentences(3, 21), sentences(1, 5)],
        {"ids": TOKENS, "mask": TOKENS},
    )


RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}
ENCODERS: dict[str, dict[str, Any]] = {
    "bert": SMALL,
    "roberta": SMALL,
    "deberta-v2": SMALL | RELATIVE,
    "mpnet": SMALL,
    "convbert": SMALL | {"embedding_size": 16, "conv_kernel_size": 3},
    "modernbert": SMALL | {"local_attention": 8},
    "xlnet": {"vocab_size": WORDS, "d_model": WIDTH, "n_layer": 1, "n_head": 4, "d_inner": 48},
}
for name, settings in ENCODERS.items():
    register(partial(encoder, name, **settings), name.replace("-", "_"))


def decode(model: nn.Module, ids: Tensor, mask: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
    """The logits, and then each layer's keys and values."""
    from transformers import DynamicCache

    cache = DynamicCache()
    for layer in range(len(past) // 2):
        cache.update(past[2 * layer], past[2 * layer + 1], layer)
    logits = model(input_ids=ids, attention_mask=mask, past_key_values=cache, use_cache=True).logits
    return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def decoder(name: str, shared_heads: int = HEADS, **settings: Any) -> Architecture:
    names = [f"{kind}{layer}" for layer in range(LAYERS) for kind in ("keys", "values")]

    def step(batch: int, earlier: int, fresh: int) -> Inputs:
        mask = (torch.arange(earlier + fresh) >= torch.arange(batch)[:, None]).long()
        past = {name: torch.randn(batch, shared_heads, earlier, WIDTH // HEADS) for name in names}
        return {"ids": torch.randint(3, WORDS, (batch, fresh)), "mask": mask} | past

    if shared_heads != HEADS:
        settings |= {"num_key_value_heads": shared_heads, "head_dim": WIDTH // HEADS}
    axes = {name: {0: "batch", 2: "earlier"} for name in names}
    return Architecture(
        configured(name, "AutoModelForCausalLM", **SMALL | settings),
        decode,
        [step(2, 5, 3), step(3, 12, 1), step(1, 0, 7)],
        {"ids": TOKENS, "mask": {0: "batch", 1: "total"}} | axes,
    )


EXPERTS = {"num_local_experts": 4, "experts_implementation": "batched_mm"}
DECODERS: dict[str, dict[str, Any]] = {
    "gpt2": {},
    "gpt_neox": {},
    "bloom": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": WIDTH},
    "llama": {"shared_heads": 2},
    "qwen3": {"shared_heads": 1},
    "gemma2": {"shared_heads": 2, "sliding_window": 4, "attn_implementation": "eager"},
    "mixtral": {"shared_heads": 2} | EXPERTS,
}
for name, settings in DECODERS.items():
    register(partial(decoder, name, **settings), name)


@register
def t5() -> Architecture:
    def pair(batch: int, length: int, target: int) -> Inputs:
        return sentences(batch, length) | {"target": torch.randint(3, WORDS, (batch, target))}

    return Architecture(
        configured("t5", "AutoModelForSeq2SeqLM", **T5),
        lambda model, ids, mask, target: model(ids, mask, target, use_cache=False).logits,
        [pair(2, 11, 4), pair(3, 25, 1)],
        {"ids": TOKENS, "mask": TOKENS, "target": {0: "batch", 1: "target"}},
    )


def transcribe(model: nn.Module, mel: Tensor, ids: Tensor) -> Tensor:
    mask = torch.ones_like(ids)
    return model(mel, decoder_input_ids=ids, decoder_attention_mask=mask, use_cache=False).logits


@register
def whisper() -> Architecture:
    settings = {"vocab_size": WORDS, "d_model": WIDTH, "num_mel_bins": 8, "pad_token_id": 1}
    for side in ("encoder", "decoder"):
        settings |= {f"{side}_layers": 1, f"{side}_attention_heads": HEADS, f"{side}_ffn_dim": 48}

    def clip(batch: int, length: int) -> Inputs:
        return {"mel": torch.randn(batch, 8, 40), "ids": torch.randint(3, WORDS, (batch, length))}

    return Architecture(
        configured("whisper", "AutoModelForSpeechSeq2Seq", max_source_positions=20, **settings),
        transcribe,
        [clip(2, 4), clip(1, 9)],
        {"mel": {0: "batch"}, "ids": TOKENS},
    )


def waveform_model(name: str, **settings: Any) -> Architecture:
    settings |= {"conv_dim": [16, 16], "conv_stride": [5, 2], "conv_kernel": [10, 3]}
    settings |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    return Architecture(
        configured(name, "AutoModelForCTC", **SMALL | settings),
        lambda model, wave: model(wave).logits,
        [{"wave": torch.randn(2, 200)}, {"wave": torch.randn(1, 333)}],
        {"wave": TOKENS},
    )


register(partial(waveform_model, "wav2vec2"), "wav2vec2")
register(
    partial(
        waveform_model, "wav2vec2-conformer", conv_depthwise_kernel_size=5, max_source_positions=40
    ),
    "conformer",
)
