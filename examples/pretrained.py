"""Checks library models against eager. Needs ``pip install transformers timm``; downloads 1.4 GB of weights."""

import argparse
import collections
import contextlib
import functools
import logging
import re
import sys
from collections.abc import Iterator
from typing import Any

import timm
import torch
import transformers
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from inductor_ext._measure.accuracy import Difference, in_float64, relative_error

SENTENCES = ["A short one.", "The second sentence is a good deal longer, so that the first one has to be padded."]
PROMPTS = ["translate English to German: The house is small.", "The capital of France is"]


class Decisions(logging.Handler):
    """Counts what the backend made of each op."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: collections.Counter[str] = collections.Counter()

    def emit(self, record: logging.LogRecord) -> None:
        if decision := re.match(r"(\S+) on .* -> (.*?):", record.getMessage()):
            self.counts[" as ".join(decision.groups())] += 1


@contextlib.contextmanager
def counting_decisions() -> Iterator[Decisions]:
    decisions, log = Decisions(), logging.getLogger("inductor_ext")
    log.setLevel(logging.INFO)
    log.addHandler(decisions)
    with torch.compiler.config.patch(force_disable_caches=True):  # A graph from a cache would log no decisions.
        yield decisions
    log.removeHandler(decisions)


def check_tokens(name: str, kind: Any, device: str) -> bool:
    """Generates text from a padded batch with written-out attention, and compares the tokens with eager's."""
    model = kind.from_pretrained(name, attn_implementation="eager").to(device, torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt").to(device)
    generate = functools.partial(model.generate, **batch, max_new_tokens=12, do_sample=False)
    eager = generate()
    for part in (model, model.encoder) if model.config.is_encoder_decoder else (model,):
        part.forward = torch.compile(part.forward, backend="inductor_ext")
    with counting_decisions() as decisions:
        ours = generate()
    is_same = torch.equal(ours, eager)
    texts = tokenizer.batch_decode(ours, skip_special_tokens=True)
    print(
        f"{name}: {'the same tokens as' if is_same else 'other tokens than'} eager, {texts}; {dict(decisions.counts)}"
    )
    return is_same and bool(decisions.counts)


@torch.enable_grad()
def check_training(name: str, device: str) -> bool:
    """Compares the loss of a language model on a padded batch, and all its gradients, with eager's in float64."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name).to(device, torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt").to(device)
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)

    def loss_and_gradients(forward: Any) -> tuple[Tensor, Tensor]:
        loss = forward(**batch, labels=labels, use_cache=False).loss
        return loss.detach(), torch.cat([each.flatten() for each in torch.autograd.grad(loss, [*model.parameters()])])

    with counting_decisions() as decisions:
        results = loss_and_gradients(torch.compile(model, backend="inductor_ext")), loss_and_gradients(model)
    exact = loss_and_gradients(model.double())
    ours, eager = ([relative_error(Difference(*pair)) for pair in zip(each, exact)] for each in results)
    print(
        f"{name}, training: relative error {ours[0]:.1e} in the loss and {ours[1]:.1e} in the gradients,"
        f" eager's {eager[0]:.1e} and {eager[1]:.1e}; {dict(decisions.counts)}"
    )
    has_our_loss = any("cross_entropy" in each for each in decisions.counts)
    return has_our_loss and all(error < max(1e-5, 2 * other) for error, other in zip(ours, eager))


def check(name: str, model: nn.Module, **inputs: Tensor) -> bool:
    """Compares our error from float64 with eager's, because a deep model amplifies any rounding, eager's too."""

    def forward(model: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        output = model(**inputs)
        return getattr(output, "last_hidden_state", output)

    with counting_decisions() as decisions:
        results = torch.compile(forward, backend="inductor_ext", dynamic=False)(model, inputs), forward(model, inputs)
    exact = forward(model.double(), in_float64(inputs))
    ours, eager = (relative_error(Difference(each, exact)) for each in results)
    print(f"{name}: relative error {ours:.1e}, eager's {eager:.1e}; {dict(decisions.counts)}")
    return ours < max(1e-5, 2 * eager) and bool(decisions.counts)


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2", help="a hub name or a folder")
    parser.add_argument("--wav2vec2", default="facebook/wav2vec2-base-960h", help="a hub name or a folder")
    parser.add_argument("--whisper", default="openai/whisper-tiny", help="a hub name or a folder")
    parser.add_argument("--t5", default="google-t5/t5-small", help="a hub name or a folder")
    parser.add_argument("--gpt2", default="openai-community/gpt2", help="a hub name or a folder")
    args = parser.parse_args()
    encoder = args.encoder
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False

    bert = transformers.AutoModel.from_pretrained(encoder, attn_implementation="sdpa").to(device, torch.float32).eval()
    batch = transformers.AutoTokenizer.from_pretrained(encoder)(SENTENCES, padding=True, return_tensors="pt").to(device)
    with sdpa_kernel(SDPBackend.MATH):
        passed = check(f"{encoder}, padded batch", bert, **batch)

    # Its attention pools every stage to 7 x 7, which is uneven at this image size.
    pvt = timm.create_model("pvt_v2_b2_li", depths=(1, 1, 1, 1)).to(device).eval()
    images = torch.randn(2, 3, 300, 260, device=device)
    passed &= check("PVTv2-linear, random weights", pvt, x=images)

    wav2vec2 = transformers.Wav2Vec2Model.from_pretrained(args.wav2vec2).to(device, torch.float32).eval()
    seconds = torch.arange(32000, device=device) / 16000
    chirp = torch.sin(2000 * seconds**2)[None] + 0.1 * torch.randn(1, 32000, device=device)
    passed &= check(args.wav2vec2, wav2vec2, input_values=chirp)

    whisper = transformers.WhisperModel.from_pretrained(args.whisper).encoder.to(device, torch.float32).eval()
    mel = transformers.WhisperFeatureExtractor()(chirp[0].cpu(), sampling_rate=16000, return_tensors="pt")
    features = mel.input_features.to(device)
    passed &= check(f"{args.whisper}, encoder", whisper, input_features=features)

    passed &= check_tokens(args.t5, transformers.AutoModelForSeq2SeqLM, device)
    passed &= check_tokens(args.gpt2, transformers.AutoModelForCausalLM, device)
    passed &= check_training(args.gpt2, device)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
