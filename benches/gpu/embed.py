"""The baseline of the `embed` cases: MiniLM-L6 with seeded weights, replayed as a CUDA Graph.

Usage: embed.py WEIGHTS NAME...

Writes the named tensors to WEIGHTS as f32. Then, for each line of standard input, which is a batch of
token ids in JSON, it prints the times from ids to embeddings, and the embeddings.
"""

import json
import sys
import time
from typing import Any

import torch
from transformers import BertConfig, BertModel

RUNS = 20


class Replay:
    """One recording, from pinned ids to pinned embeddings."""

    def __init__(self, encoder: Any, batch: list[list[int]]) -> None:
        self.ids = torch.tensor(batch).pin_memory()
        self.out = torch.empty(len(batch), 384).pin_memory()
        self.graph = torch.cuda.CUDAGraph()

        def embed() -> None:
            tokens = encoder(self.ids.cuda(non_blocking=True)).last_hidden_state
            self.out.copy_(torch.nn.functional.normalize(tokens.mean(1)), non_blocking=True)

        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                embed()
        torch.cuda.synchronize()
        with torch.cuda.graph(self.graph):
            embed()

    def micros(self) -> float:
        start = time.perf_counter()
        self.graph.replay()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6


def main() -> None:
    torch.manual_seed(1)
    torch.set_grad_enabled(False)
    config = BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
    encoder = BertModel(config, add_pooling_layer=False).eval()
    # Biases start as zeros, which would hide a mistake with them.
    for parameter in encoder.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.03)
    tensors = encoder.state_dict()
    torch.cat([tensors[name].flatten() for name in sys.argv[2:]]).numpy().tofile(sys.argv[1])
    encoder.cuda()
    print(json.dumps(torch.__version__), flush=True)
    replays: dict[str, Replay] = {}
    for line in sys.stdin:
        if line not in replays:
            replays[line] = Replay(encoder, json.loads(line))
        times = [replays[line].micros() for _ in range(RUNS)]
        print(json.dumps([times, replays[line].out.tolist()]), flush=True)


if __name__ == "__main__":
    main()
