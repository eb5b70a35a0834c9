"""Prints `reference.json`: what transformers computes in f32, for the tests to compare with."""

import json
import math
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaConfig,
    LlamaForCausalLM,
)

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["What is the capital of France?", "Write a Python function that adds two numbers.", "Übersetze 猫 ins Englische."]
COMMON = {"model_type": "llama", "vocab_size": 259, "max_position_embeddings": 512, "rms_norm_eps": 1e-5, "rope_theta": 500.0}
SCALING = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
KEYS = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim"]
# Between them they have every size of team in `multiply`.
SHAPES: list[dict[str, Any]] = [
    dict(zip(KEYS, [136, 2312, 2, 4, 2, 64]), tie_word_embeddings=True, rope_scaling=SCALING),
    dict(zip(KEYS, [1032, 72, 1, 2, 1, 128]), tie_word_embeddings=False),
    dict(zip(KEYS, [24, 4104, 1, 3, 3, 32]), tie_word_embeddings=False),
]
# The tests end a step at each of these.
ENDS = [1, 2, 64, 65, 66, 200, 299, 300]


def seeded(name: str, shape: torch.Size) -> torch.Tensor:
    """As `seeded` in tests/seeded.rs. Each value is exact in bf16."""
    seed = 0
    for byte in name.encode():
        seed = (seed * 31 + byte) % 2**16
    bits = (torch.arange(shape.numel()) + seed) * 2654435761 % 2**32
    bits = (bits ^ bits >> 15) * 99194853 % 2**32 >> 24
    if len(shape) == 1:
        return (bits // 4 + 96) / 128
    return ((bits - 128) / 2 ** (5 + math.isqrt(shape[1]).bit_length())).reshape(shape)


def rounded(values: torch.Tensor) -> list[float]:
    return [round(value, 3) for value in values.tolist()]


def small(shape: dict[str, Any]) -> dict[str, Any]:
    config = COMMON | shape
    model = LlamaForCausalLM(LlamaConfig(**json.loads(json.dumps(config)))).eval()
    for name, parameter in model.named_parameters():
        parameter.copy_(seeded(name, parameter.shape))
    logits = model(torch.tensor([[(7 * at * at + at) % 259 for at in range(ENDS[-1])]])).logits[0]
    return {"config": config, "logits": [[end, rounded(logits[end - 1, ::6])] for end in ENDS]}


def real(model: Any, tokenizer: Any, text: str) -> dict[str, Any]:
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True, return_tensors="pt", return_dict=True)
    count = prompt["input_ids"].shape[1]
    made = model.generate(**prompt, max_new_tokens=24, do_sample=False, output_logits=True, return_dict_in_generate=True)
    return {
        "text": text,
        "prompt": made.sequences[0, :count].tolist(),
        "tokens": made.sequences[0, count:].tolist(),
        "answer": tokenizer.decode(made.sequences[0, count:], skip_special_tokens=True),
        "logits": [rounded(logits[0, ::2048]) + rounded(logits.max(1).values) for logits in made.logits],
    }


def main() -> None:
    torch.set_grad_enabled(False)
    model = AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)
    cases = {"seeded": [small(shape) for shape in SHAPES], "real": [real(model, tokenizer, text) for text in PROMPTS]}
    print(json.dumps(cases, separators=(",", ":"), ensure_ascii=False))


if __name__ == "__main__":
    main()
