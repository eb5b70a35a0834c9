"""The baseline of `generate/135m` and `generate/1b`: transformers with a static cache, compiled with CUDA Graphs.

Usage: generate.py CONFIG WEIGHTS NAME...

Writes the named tensors of a seeded model to WEIGHTS as bf16. Each line of standard input has a prompt and a
number of steps. The answer has the time of each step, the token that it took, and the last step's logits.
"""

import json
import sys
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, StaticCache

DEVICE = "cuda"


def main() -> None:
    torch.manual_seed(1)
    torch.set_grad_enabled(False)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**json.loads(sys.argv[1])), dtype=torch.bfloat16).eval()
    tensors = model.state_dict()
    with open(sys.argv[2], "wb") as file:
        file.writelines(tensors[name].view(torch.int16).cpu().numpy().data for name in sys.argv[3:])
    print(json.dumps(torch.__version__), flush=True)
    cache = None

    def step(tokens: Any, positions: Any) -> tuple[Any, Any]:
        logits = model(tokens, position_ids=positions[None], cache_position=positions, past_key_values=cache, use_cache=True).logits
        return logits[:, -1:].argmax(-1), logits[0, -1]

    compiled = torch.compile(step, mode="reduce-overhead", fullgraph=True)
    for line in sys.stdin:
        prompt, steps = json.loads(line)
        if cache is None:
            cache = StaticCache(config=model.config, max_cache_len=len(prompt) + steps)
        cache.reset()
        positions = torch.arange(len(prompt) + steps, device=DEVICE)
        token, logits = step(torch.tensor([prompt], device=DEVICE), positions[: len(prompt)])
        position, tokens, times = positions[len(prompt), None].clone(), [token.item()], []
        for _ in range(steps):
            start = time.perf_counter()
            token, logits = compiled(token.clone(), position)
            position += 1
            tokens.append(token.item())
            times.append((time.perf_counter() - start) * 1e6)
        print(json.dumps([times, tokens[:-1], logits.float().tolist()]), flush=True)


if __name__ == "__main__":
    main()
