"""The loss modules against float64 formulas that share no code with them."""

import subprocess
import sys

import pytest
import torch
from torch.nn.functional import cross_entropy, logsigmoid

import trl_fused
from trl_fused import FusedLinearCPOLoss, FusedLinearDPOLoss, FusedLinearKTOLoss, FusedLinearORPOLoss

PAIRS = 3


def problem(length=47, size=31, vocab=123, biased=False, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    shapes = [(2 * PAIRS, length, size), (vocab, size)] + [(vocab,)] * biased
    leaves = [(torch.randn(shape, device=device) / size**0.25).to(dtype).requires_grad_() for shape in shapes]
    targets = torch.randint(vocab, (2 * PAIRS, length), device=device)
    targets[torch.rand(targets.shape, device=device) < 0.3] = -100
    logps = sequence_logps(leaves, targets).detach()
    return leaves, targets, (logps + 3 * torch.randn_like(logps)).float()


def sequence_logps(leaves, targets):
    logits = torch.nn.functional.linear(*(leaf.double() for leaf in leaves))
    return -cross_entropy(logits.transpose(1, 2), targets, reduction="none").sum(1)


def formula(name, logps, counts, reference):
    (chosen, rejected), (mean_chosen, mean_rejected) = logps.chunk(2), (logps / counts).chunk(2)
    gain, loss = (logps - reference).chunk(2)
    nll = -chosen.sum() / counts[:PAIRS].sum()
    if name == "DPO":
        return (0.8 * -logsigmoid(0.2 * (gain - loss)) + 0.3 * torch.relu(1 - 0.2 * (gain - loss))).mean() + 0.5 * nll
    if name == "KTO":
        return torch.cat(
            [0.7 * (1 - (0.2 * (gain - 0.4)).sigmoid()), 1.6 * (1 - (0.2 * (0.4 - loss)).sigmoid())]
        ).mean()
    if name == "CPO":
        return -logsigmoid(0.05 * (chosen - rejected)).mean() + 0.6 * nll
    if name == "SimPO":
        logit = 2.5 * (mean_chosen - mean_rejected) - 0.7
        return -(0.9 * logsigmoid(logit) + 0.1 * logsigmoid(-logit)).mean()
    odds = [mean.exp() / (1 - mean.exp()) for mean in (mean_chosen, mean_rejected)]
    return nll - 0.3 * logsigmoid((odds[0] / odds[1]).log()).mean()


SETTINGS = {
    "DPO": dict(beta=0.2, loss_type=["sigmoid", "hinge", "sft"], loss_weights=[0.8, 0.3, 0.5]),
    "KTO": dict(beta=0.2, desirable_weight=0.7, undesirable_weight=1.6),
    "CPO": dict(beta=0.05, nll_scale=0.6),
    "SimPO": dict(beta=2.5, gamma=0.7, label_smoothing=0.1),
    "ORPO": dict(beta=0.3),
}


def call(name, leaves, targets, reference, wrap=lambda module: module, **options):
    keywords = {"bias": leaves[2]} if len(leaves) == 3 else {}
    if name in ("DPO", "KTO"):
        keywords |= {"ref_chosen_logps": reference[:PAIRS], "ref_rejected_logps": reference[PAIRS:]}
    keywords |= {"kl": torch.tensor([0.4], device=targets.device)} if name == "KTO" else {}
    module = getattr(trl_fused, f"FusedLinear{name}Loss")(**SETTINGS[name], **options)
    return wrap(module)(*leaves[:2], targets, **keywords)


def assert_matches_formula(name, leaves, targets, reference, tolerance, **options):
    loss = call(name, leaves, targets, reference, **options).loss
    wide = [leaf.detach().double().requires_grad_() for leaf in leaves]
    expected = formula(name, sequence_logps(wide, targets), (targets != -100).sum(1), reference)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    for grad, truth in zip(torch.autograd.grad(loss, leaves), torch.autograd.grad(expected, wide), strict=True):
        assert (grad - truth).norm() < tolerance * truth.norm()


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("biased", [False, True])
def test_loss_and_gradients(name, biased):
    assert_matches_formula(name, *problem(biased=biased), 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("name", SETTINGS)
def test_at_a_real_vocabulary(name):
    assert_matches_formula(name, *problem(47, 896, 151_936, device="cuda", dtype=torch.bfloat16), 5e-3)


@pytest.mark.parametrize("name", SETTINGS)
def test_under_torch_compile(name):
    torch.compiler.reset()
    assert_matches_formula(name, *problem(), 1e-4, wrap=lambda module: torch.compile(module, backend="aot_eager"))


@pytest.mark.parametrize("name", SETTINGS)
def test_under_autocast_and_no_grad(name):
    leaves, targets, reference = problem()
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        loss = call(name, leaves, targets, reference).loss
    logps = sequence_logps([leaf.bfloat16() for leaf in leaves], targets)
    assert loss.dtype == torch.float32 and not loss.requires_grad
    assert loss.item() == pytest.approx(formula(name, logps, (targets != -100).sum(1), reference).item(), rel=1e-4)


@pytest.mark.parametrize("name", SETTINGS)
def test_reductions_agree(name):
    mean, total, each = (call(name, *problem(), reduction=kind).loss for kind in ("mean", "sum", "none"))
    examples = 2 * PAIRS if name == "KTO" else PAIRS
    assert each.shape == (examples,)
    torch.testing.assert_close([total, each.mean()], [examples * mean, mean])


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("empty", [1, slice(None)])
def test_rows_without_targets_stay_finite_and_get_no_gradient(name, empty):
    leaves, targets, reference = problem()
    targets[empty] = -100
    loss = call(name, leaves, targets, reference).loss
    grads = torch.autograd.grad(loss, leaves)
    assert loss.isfinite() and grads[1].isfinite().all() and not grads[0][empty].any()


def test_kto_on_unpaired_rows_is_kto_on_the_same_rows_as_pairs():
    (hidden, weight), targets, reference = problem()
    order, kto = torch.tensor([4, 0, 1, 5, 2, 3]), FusedLinearKTOLoss(**SETTINGS["KTO"])
    mixed = kto(hidden[order], weight, targets[order], desirable=order < PAIRS, ref_logps=reference[order], kl=0.4)
    paired = call("KTO", [hidden, weight], targets, reference)
    torch.testing.assert_close((mixed.loss, mixed.chosen_rewards), (paired.loss, paired.chosen_rewards))
    logps = sequence_logps([hidden, weight], targets).float()
    torch.testing.assert_close(paired.rejected_rewards, 0.2 * (logps - reference)[PAIRS:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("gap", [10.0, 18.0, 200.0])
def test_orpo_stays_finite_when_answers_are_certain(gap):
    hidden, weight = torch.ones(2, 3, 1, requires_grad=True), torch.tensor([[gap], [0.0]], requires_grad=True)
    loss = FusedLinearORPOLoss()(hidden, weight, torch.zeros(2, 3, dtype=torch.long)).loss
    assert loss.item() == pytest.approx(0.1 * 0.6931, abs=1e-4)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(loss, [hidden, weight]))


def test_wrong_shapes_are_errors_and_never_broadcast():
    (hidden, weight), targets, reference = problem()
    with pytest.raises(ValueError, match="has 5 rows"):
        FusedLinearCPOLoss()(hidden[:5], weight, targets[:5])
    for wrong in (reference[:1], reference[:PAIRS, None], reference[0], None):
        with pytest.raises(ValueError, match=r"ref_chosen_logps must be a tensor of shape \[3\]"):
            FusedLinearDPOLoss()(hidden, weight, targets, ref_chosen_logps=wrong, ref_rejected_logps=reference[PAIRS:])
    with pytest.raises(ValueError, match="desirable must have dtype bool"):
        FusedLinearKTOLoss()(hidden, weight, targets, desirable=-torch.ones(6), ref_logps=reference)
    with pytest.raises(ValueError, match="Pass either"):
        FusedLinearKTOLoss()(hidden, weight, targets)
    with pytest.raises(ValueError, match="reduction is 'max'"):
        FusedLinearCPOLoss(reduction="max")


def test_modules_import_neither_trl_nor_transformers():
    code = """if True:
        import sys, torch, trl_fused
        trl_fused.FusedLinearCPOLoss()(torch.ones(2, 3, 4), torch.ones(5, 4), torch.ones(2, 3).long())
        print(sorted({"trl", "transformers"} & set(sys.modules)))"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"
