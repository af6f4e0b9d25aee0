import torch

from rollbook.policy.rounding import round_without_bias


def test_an_update_too_small_for_bfloat16_survives_on_average():
    torch.manual_seed(1)
    base = (0.05 * torch.randn(512, 512)).bfloat16().float()
    update = 1e-5 * torch.randn(512, 1) @ torch.randn(1, 512)

    def share_kept(rounded):
        return float(((rounded.float() - base) * update).sum() / update.square().sum())

    assert share_kept((base + update).bfloat16()) < 0.5
    assert abs(share_kept(round_without_bias(base + update, torch.bfloat16)) - 1) < 0.03
    assert torch.equal(round_without_bias(base, torch.bfloat16).float(), base)
