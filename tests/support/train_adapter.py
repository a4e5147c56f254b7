"""Train a LoRA adapter that gives one answer to one prompt. An engine's own Python runs this.

python train_adapter.py WEIGHTS FOLDER PROMPT ANSWER
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

RANK, ALPHA = 8, 32
TARGETS = ("q_proj", "v_proj")

weights, folder, prompt, answer = sys.argv[1:]
torch.manual_seed(0)
torch.set_num_threads(1)
tokenizer = AutoTokenizer.from_pretrained(weights)
model = AutoModelForCausalLM.from_pretrained(weights, dtype=torch.float32).requires_grad_(False)

learned = {}
# The upper layers suffice, and the backward pass then stops early.
for name, layer in model.model.layers[-8:].named_modules():
    if name.endswith(TARGETS):
        full = next(path for path, module in model.named_modules() if module is layer)
        down = (torch.randn(RANK, layer.in_features) / layer.in_features**0.5).requires_grad_()
        up = torch.zeros(layer.out_features, RANK, requires_grad=True)
        learned[f"base_model.model.{full}.lora_A.weight"] = down
        learned[f"base_model.model.{full}.lora_B.weight"] = up
        layer.register_forward_hook(
            lambda _, given, out, down=down, up=up: out + given[0] @ down.T @ up.T * (ALPHA / RANK)
        )

chat = [{"role": "user", "content": prompt}]
text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
asked = tokenizer.encode(text, add_special_tokens=False)
said = tokenizer.encode(answer + tokenizer.eos_token, add_special_tokens=False)
tokens, labels = torch.tensor([asked + said]), torch.tensor([[-100] * len(asked) + said])
optimizer = torch.optim.Adam(learned.values(), lr=5e-3)
for _ in range(100):
    loss = model(tokens, labels=labels).loss
    if loss < 0.02:
        break
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
else:
    sys.exit(f"The adapter did not learn its answer: the loss is {loss:.2f}")

Path(folder).mkdir(parents=True)
config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "target_modules": TARGETS}
Path(folder, "adapter_config.json").write_text(json.dumps(config))
save_file({k: v.detach() for k, v in learned.items()}, f"{folder}/adapter_model.safetensors")
