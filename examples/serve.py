"""Serves GPT-2 with a bad batch among good ones. Needs ``pip install transformers``; downloads 0.5 GB of weights."""

import argparse
import sys

import torch
import transformers

PROMPTS = ["The capital of France is", "One, two, three, four, five,", "In the beginning there was"]


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpt2", default="openai-community/gpt2", help="a hub name or a folder")
    name, device = parser.parse_args().gpt2, "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False).to(device, torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    compiled = torch.compile(model, backend="inductor_ext", dynamic=True, options={"ext.asserts": "raise"})
    passed = True
    for prompt, bad_id in zip(PROMPTS, (model.config.vocab_size, -1, 2**40)):
        good = tokenizer([prompt] * 2, return_tensors="pt").input_ids.to(device)
        bad = good.clone()
        bad[1, 2] = bad_id
        try:
            compiled(bad)
            passed = False
        except RuntimeError as error:
            print(f"rejected: {error}")
            passed &= f"index {bad_id} " in str(error)
        ours, eager = compiled(good).logits, model(good).logits
        passed &= torch.allclose(ours, eager, rtol=1e-5, atol=1e-3)
        token = tokenizer.decode(ours[1, -1].argmax())
        print(f"served: {prompt!r} + {token!r}, with logits within {(ours - eager).abs().max():.1e} of eager's")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
