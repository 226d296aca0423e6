"""Mutants and perturbations in plain PyTorch, written independently of kcur to check its findings.

A mutant and a perturbation are dicts with the keys that `verification.jsonl` uses. This module imports only
torch, so that `confirm_mutants` can paste it into stand-alone programs. It has no sandbox.
"""

import collections
import copy
import math

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

NORMS = ("batch_norm", "instance_norm", "group_norm", "layer_norm", "rms_norm")


def list_tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def is_close(actual, expected, tolerance):
    """The check of a typical harness: equal shapes, and `torch.allclose` for every output."""
    return [leaf.shape for leaf in actual] == [leaf.shape for leaf in expected] and all(
        torch.allclose(left.to(right.dtype), right, atol=tolerance, rtol=tolerance)
        for left, right in zip(actual, expected, strict=True)
    )


class CallHook(TorchFunctionMode):
    """Replaces each torch call by `handler(name, occurrence, function, args, kwargs)`."""

    def __init__(self, handler):
        self.handler, self.call_counts = handler, collections.Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        self.call_counts[name] += 1
        return self.handler(name, self.call_counts[name] - 1, func, args, kwargs or {})


class PlainTask:
    """Runs the task that `namespace` defines, as itself or as a mutant."""

    def __init__(self, namespace, mode, device):
        self.namespace, self.mode, self.device = namespace, mode, device

    def build_model(self, seed, perturbation=None):
        torch.manual_seed(seed)
        arguments = self.namespace.get("get_init_inputs", list)()
        model = self.namespace["Model"](*self.move_to_device(arguments)).to(self.device)
        if self.mode == "eval":
            model.eval()
        if any(map(torch.nn.parameter.is_lazy, model.parameters())):
            model(*self.generate_inputs(seed))
        if selection := (perturbation or {}).get("weights"):
            for weight in get_weights(model).values():
                is_neutral = bool((weight == 0).all() or (weight == 1).all())
                if selection == "all" or is_neutral or weight.squeeze().dim() <= 1:
                    weight.add_(torch.rand_like(weight) - 0.5)
        return model

    def generate_inputs(self, seed, perturbation=None):
        change = (perturbation or {}).get("inputs")

        def perturb_sample(name, occurrence, function, args, kwargs):
            sample = function(*args, **kwargs)
            if not change or name not in ("rand", "rand_like", "uniform_", "randn", "randn_like", "normal"):
                return sample
            scale, offset = change["scale"], change["offset"]
            if group := change.get("group"):
                shape = [1] * sample.dim()
                if shape and group != "draw":
                    dimension = {"sample": 0, "channel": min(1, len(shape) - 1), "feature": -1}[group]
                    shape[dimension] = sample.size(dimension)
                scale = 0.5 + (scale - 0.5) * torch.rand(shape, device=sample.device)
                offset = offset * torch.randn(shape, device=sample.device)
            domain = "real" if "randn" in name or name == "normal" else change.get("uniform_domain", "real")
            if domain == "unit":
                return sample.pow_(1 / scale)
            return sample.mul_(scale).add_(offset if domain == "real" else 0)

        torch.manual_seed(seed)
        with torch.device(self.device), CallHook(perturb_sample):
            return self.move_to_device(self.namespace["get_inputs"]())

    def move_to_device(self, values):
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.device), list(values))

    def run_forward(self, model, inputs, handler=None):
        torch.manual_seed(0)
        inputs = tree_map_only(torch.Tensor, torch.clone, inputs)
        with CallHook(
            handler or (lambda name, occurrence, function, args, kwargs: function(*args, **kwargs))
        ):
            leaves = tree_leaves(model(*inputs))
        return [
            torch.as_tensor(leaf).clone() for leaf in leaves if isinstance(leaf, torch.Tensor | int | float)
        ]

    def run_mutant(self, model, mutant, inputs, generate_other_inputs):
        if mutant["mutation"] == "ignore-weights":
            model = copy.deepcopy(model)
            for name, value in mutant["weights"].items():
                get_weights(model)[name].fill_(value)
            return self.run_forward(model, inputs)
        cached_values = []

        def capture_value(name, occurrence, function, args, kwargs):
            result = function(*args, **kwargs)
            if (name, occurrence) == (mutant["operator"], mutant.get("occurrence", 0)):
                cached_values.append(list_tensors(result)[mutant.get("result_index", 0)].clone())
            return result

        def mutate_call(name, occurrence, function, args, kwargs):
            if (name, occurrence) != (mutant["operator"], mutant.get("occurrence", 0)):
                return function(*args, **kwargs)
            return call_mutated(mutant, function, args, kwargs, cached_values)

        if mutant["mutation"] == "cached":
            self.run_forward(model, generate_other_inputs(), capture_value)
        return self.run_forward(model, inputs, mutate_call)

    def does_mutant_pass(self, mutant, tolerance, seed, perturbation=None):
        """Return whether the mutant passes on one sample, or None if the reference is not finite there."""
        model, inputs = self.build_model(seed, perturbation), self.generate_inputs(seed, perturbation)
        expected = self.run_forward(model, inputs)
        if any(leaf.isnan().any() for leaf in expected):
            return None
        actual = self.run_mutant(model, mutant, inputs, lambda: self.generate_inputs(seed + 1, perturbation))
        return is_close(actual, expected, tolerance)


def get_weights(model):
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return weights | {name: buffer for name, buffer in model.named_buffers() if "running_" in name}


def call_mutated(mutant, function, args, kwargs, cached_values):
    mutation, operand = mutant["mutation"], list_tensors((args, kwargs))[mutant.get("operand_index", 0)]
    if mutation == "subsample":
        dimension = mutant.get("dimension", 0)
        size = operand.size(dimension)
        indices = size - 1 - torch.arange(size, device=operand.device).flip(0) % math.ceil(size / 8)

        def repeat_last_part(tensor):
            is_reduced = tensor.shape[dimension : dimension + 1] == (size,)
            is_weight = isinstance(tensor, torch.nn.Parameter)
            return tensor.index_select(dimension, indices) if is_reduced and not is_weight else tensor

        args, kwargs = tree_map_only(torch.Tensor, repeat_last_part, (args, kwargs))
        return function(*args, **kwargs)
    source = operand.clone() if mutation in ("skip", "affine") else None
    result = function(*args, **kwargs)
    target = list_tensors(result)[mutant.get("result_index", 0)]
    if source is None:
        target.copy_(cached_values[0]) if cached_values else target.zero_()
        return result
    weight, bias = (kwargs.get(key) if mutant["operator"] in NORMS else None for key in ("weight", "bias"))
    if mutant["operator"] in NORMS[:3]:
        weight, bias = (x if x is None else x.view(-1, *[1] * (source.dim() - 2)) for x in (weight, bias))
    weight, bias = 1 if weight is None else weight, 0 if bias is None else bias
    if mutation == "affine" and "coefficients" not in mutant:
        step = source.numel() // 2**20 | 1
        x, y = (tensor.flatten()[::step].double() for tensor in (source, (target - bias) / weight))
        slope = ((x - x.mean()) * (y - y.mean())).sum() / (x - x.mean()).square().sum().clamp(min=1e-30)
        mutant["coefficients"] = slope.item(), (y.mean() - slope * x.mean()).item()
    slope, intercept = mutant.get("coefficients", (1, 0))
    target.copy_(source.mul_(slope).add_(intercept).mul_(weight).add_(bias))
    return result
