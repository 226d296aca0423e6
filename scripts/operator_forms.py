"""Model-written forms of torch's operators, which `obfuscate.write_out_operators` copies into programs.

`name_v1` and `name_v2` replace the function or layer `name`. Every other definition is a helper.
"""

import math

import torch
import torch.nn as nn
import torch.nn.functional as F


def _reduce(loss, reduction):
    if reduction == "none":
        return loss
    return loss.sum() if reduction == "sum" else loss.sum() / loss.numel()


def _broadcast(parameter, x):
    return parameter.view(1, -1, *[1] * (x.dim() - 2))


def relu_v1(input, inplace=False):
    return torch.where(input > 0, input, torch.zeros_like(input))


def relu_v2(input, inplace=False):
    return 0.5 * (input + input.abs())


def leaky_relu_v1(input, negative_slope=0.01, inplace=False):
    return input.clamp(min=0) + negative_slope * input.clamp(max=0)


def elu_v1(input, alpha=1.0, inplace=False):
    return torch.where(input >= 0, input, alpha * (torch.exp(input) - 1))


def selu_v1(input, inplace=False):
    return 1.0507 * F.elu(input, 1.67326)


def gelu_v1(input, approximate="none"):
    return 0.5 * input * (1 + torch.erf(input * 0.70710678))


def gelu_v2(input, approximate="none"):
    return 0.5 * input * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (input + 0.044715 * input**3)))


def silu_v1(input, inplace=False):
    return input / (1 + torch.exp(-input))


def mish_v1(input, inplace=False):
    return input * torch.tanh(torch.log1p(input.exp()))


def sigmoid_v1(input):
    return 0.5 + 0.5 * torch.tanh(input / 2)


def tanh_v1(input):
    return 2 * torch.sigmoid(2 * input) - 1


def softplus_v1(input, beta=1.0, threshold=20.0):
    return torch.log(1 + torch.exp(beta * input)) / beta


def hardswish_v1(input, inplace=False):
    return input * F.relu6(input + 3) / 6


def hardsigmoid_v1(input, inplace=False):
    return (input / 6 + 0.5).clamp(0, 1)


def hardtanh_v1(input, min_val=-1.0, max_val=1.0, inplace=False):
    return torch.minimum(input.clamp_min(min_val), torch.full_like(input, max_val))


def expm1_v1(input):
    return input.exp() - 1.0


def abs_v1(input):
    return torch.maximum(input, -input)


def softmax_v1(input, dim=1):
    exponentials = (input - input.max(dim, keepdim=True).values).exp()
    return exponentials / exponentials.sum(dim, keepdim=True)


def softmax_v2(input, dim=1):
    return torch.exp(input - torch.logsumexp(input, dim=dim).unsqueeze(dim))


def log_softmax_v1(input, dim=1):
    shifted = input - input.amax(dim, keepdim=True)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def logsumexp_v1(input, dim, keepdim=False):
    return input.exp().sum(dim, keepdim=keepdim).log()


def normalize_v1(input, p=2.0, dim=1, eps=1e-12):
    return input / input.norm(p, dim, keepdim=True).clamp_min(eps)


def mse_loss_v1(input, target, reduction="mean"):
    difference = target - input
    return _reduce(difference * difference, reduction)


def l1_loss_v1(input, target, reduction="mean"):
    return _reduce((input - target).abs(), reduction)


def linear_v1(input, weight, bias=None):
    product = input @ weight.t()
    return product if bias is None else product + bias


def layer_norm_v1(input, normalized_shape, weight=None, bias=None, eps=1e-5):
    axes = [-1 - index for index in range(len(normalized_shape))]
    centered = input - input.mean(axes, keepdim=True)
    output = centered * torch.rsqrt(centered.square().mean(axes, keepdim=True) + eps)
    output = output if weight is None else output * weight
    return output if bias is None else output + bias


class ReLU_v1(nn.Module):
    def __init__(self, inplace=False):
        super().__init__()

    def forward(self, x):
        return x * (x > 0).float()


class Sigmoid_v1(nn.Module):
    def forward(self, x):
        return torch.reciprocal(1 + (-x).exp())


class Tanh_v1(nn.Module):
    def forward(self, x):
        return 1 - 2 / (torch.exp(2 * x) + 1)


class SiLU_v1(ReLU_v1):
    def forward(self, x):
        return x * x.sigmoid()


class Softsign_v1(nn.Module):
    def forward(self, x):
        return x / (1 + x.abs())


class Softmax_v1(nn.Module):
    def __init__(self, dim=1):
        super().__init__()
        self.dim = dim

    def forward(self, x):
        return x.exp() / x.exp().sum(dim=self.dim, keepdim=True)


class LeakyReLU_v1(nn.Module):
    def __init__(self, negative_slope=0.01, inplace=False):
        super().__init__()
        self.slope = negative_slope

    def forward(self, x):
        return torch.where(x < 0, x * self.slope, x)


class MSELoss_v1(nn.Module):
    def __init__(self, reduction="mean"):
        super().__init__()
        self.reduction = reduction

    def forward(self, prediction, target):
        return _reduce((prediction - target) ** 2, self.reduction)


class Linear_v1(nn.Linear):
    def forward(self, x):
        product = torch.matmul(x, self.weight.T)
        return product if self.bias is None else product + self.bias


class BatchNorm2d_v1(nn.BatchNorm2d):
    def forward(self, x):
        statistics = self.running_mean, self.running_var
        return F.batch_norm(x, *statistics, self.weight, self.bias, self.training, self.momentum, self.eps)


class BatchNorm2d_v2(nn.Module):
    def __init__(self, num_features, eps=1e-5, momentum=0.1, affine=True, track_running_stats=True):
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(num_features))
        self.beta = nn.Parameter(torch.zeros(num_features))
        self.register_buffer("running_mean", torch.zeros(num_features))
        self.register_buffer("running_var", torch.ones(num_features))
        self.eps = eps

    def forward(self, x):
        if self.training:
            mean, variance = x.mean(dim=(0, 2, 3)), x.var(dim=(0, 2, 3), unbiased=False)
        else:
            mean, variance = self.running_mean, self.running_var
        x = (x - mean[None, :, None, None]) / torch.sqrt(variance[None, :, None, None] + self.eps)
        return x * _broadcast(self.gamma, x) + _broadcast(self.beta, x)


class InstanceNorm2d_v1(nn.InstanceNorm2d):
    def forward(self, x):
        return F.instance_norm(x, weight=self.weight, bias=self.bias, eps=self.eps)


class GroupNorm_v1(nn.GroupNorm):
    def forward(self, x):
        groups = x.reshape(x.size(0), self.num_groups, -1)
        variance, mean = torch.var_mean(groups, dim=-1, correction=0, keepdim=True)
        x = ((groups - mean) * (variance + self.eps) ** -0.5).view_as(x)
        return x * _broadcast(self.weight, x) + _broadcast(self.bias, x)


class LayerNorm_v1(nn.LayerNorm):
    def forward(self, x):
        mean, mean_square = x.mean(-1, keepdim=True), (x * x).mean(-1, keepdim=True)
        return self.weight * (x - mean) / (mean_square - mean**2 + 1e-5).sqrt() + self.bias


class RMSNorm_v1(nn.RMSNorm):
    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6))
