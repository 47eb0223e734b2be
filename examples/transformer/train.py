"""Trains a small Llama with random weights for a few steps. It needs `transformers`."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

on_gpu = torch.cuda.is_available()
width, tokens = (1024, (8, 1024)) if on_gpu else (128, (2, 16))
config = LlamaConfig(
    vocab_size=4096,
    hidden_size=width,
    intermediate_size=3 * width,
    num_hidden_layers=4,
    num_attention_heads=8,
    use_cache=False,
)
torch.manual_seed(0)
with torch.device("cuda" if on_gpu else "cpu"):
    model = LlamaForCausalLM(config).bfloat16()
    batches = torch.randint(config.vocab_size, (4, *tokens))
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for batch in batches:
    loss = model(batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {loss.item():.3f}")
