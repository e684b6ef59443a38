"""Pretrained models at full size under `torch.compile`, against float64 eager mode."""

import copy

import pytest

from tests.support import error

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

pytestmark = [pytest.mark.large, pytest.mark.filterwarnings("error:anydnn leaves")]


def resnet50():
    from benchmarks.models import ResNet50

    pixels = torch.from_numpy(ResNet50().inputs(2)["pixel_values"])
    return ResNet50().module().train(), {"pixel_values": pixels, "labels": torch.tensor([3, 967])}


def bert_base():
    classifier = transformers.BertForSequenceClassification
    module = classifier.from_pretrained("google-bert/bert-base-uncased").eval()
    mask = (torch.arange(24) < torch.tensor([[24], [15]])).long()
    ids = torch.randint(1000, 30000, (2, 24)) * mask
    return module, {"input_ids": ids, "attention_mask": mask, "labels": torch.tensor([0, 1])}


def step(module, inputs):
    result = module(**inputs)
    gradients = torch.autograd.grad(result.loss, list(module.parameters()))
    return result.logits.detach(), torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize("make", [resnet50, bert_base])
def test_logits_and_gradients_are_as_near_the_truth_as_eagers(make, device):
    torch.manual_seed(0)
    module, inputs = make()
    doubles = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
    truth = step(copy.deepcopy(module).double(), doubles)
    eager = step(copy.deepcopy(module), inputs)
    ours = step(torch.compile(module, backend="anydnn", options={"device": device}), inputs)
    for name, got, peer, wanted in zip(("logits", "gradients"), ours, eager, truth, strict=True):
        print(f"{name}: anydnn {error(got, wanted):.1e}, eager {error(peer, wanted):.1e}")
        # A ReLU that rounding flips changes a gradient, in either of them.
        assert error(got, wanted) <= max(1e-4, 3 * error(peer, wanted))
