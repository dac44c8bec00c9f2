"""Runs the reference cases in `cases/`."""

import builtins
import contextlib
import enum
import importlib
import json
import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest
import torch

from lightmeter import metrics


def my_metric(inputs, targets, weights, **kwargs):
    return (inputs * weights).sum() / (targets * weights).sum()


class Huber(metrics.ElementwiseMetric):
    def __init__(self, delta, **options):
        super().__init__(**options)
        self.delta = delta

    def unreduced(self, inputs, targets, **extras):
        return torch.nn.functional.huber_loss(inputs, targets, reduction="none", delta=self.delta)


class BoundedNormalizedMSEPlus1(metrics.ElementwiseMetric):
    def __init__(self, norm, **options):
        super().__init__(**options)
        self.norm = norm

    def unreduced(self, inputs, targets, **extras):
        within = (extras["lt_mask"] & (inputs < targets)) | (extras["gt_mask"] & (inputs > targets))
        return (inputs - targets).masked_fill(within, 0) ** 2 / self.norm + 1


def load(name):
    """A file's cases, as pytest parameters."""
    content = json.loads((Path(__file__).parent / "cases" / f"{name}.json").read_text("utf-8"))
    return [pytest.param(case, content["data"], id=case["id"]) for case in content["cases"]]


def run(case, data):
    subject = None
    for index, step in enumerate(case["steps"]):
        with contextlib.ExitStack() as expecting:
            if "raises" in step:
                expecting.enter_context(pytest.raises(getattr(builtins, step["raises"])))
            if step.get("warns"):
                expecting.enter_context(pytest.warns(UserWarning))
            else:
                expecting.enter_context(warnings.catch_warnings())
                warnings.simplefilter("ignore", UserWarning)
                warnings.simplefilter("error", RuntimeWarning)
            if index == 0:
                subject = decode(case["object"], data)
            if step["op"] == "pickle":
                subject = pickle.loads(pickle.dumps(subject))
                continue
            args, kwargs = decode(step.get("args", []), data), decode(step.get("kwargs", {}), data)
            got = perform(subject, step["op"], args, kwargs)
        if step.get("expected") is not None:
            assert_matches(got, step["expected"], case["rtol"], case["atol"])


def perform(subject, op, args, kwargs):
    if op == "build":
        return None
    if op in ("getattr", "setattr", "repr", "len"):
        return getattr(builtins, op)(subject, *args)
    if op in ("gradient", "loss_and_gradient"):
        inputs = torch.as_tensor(args[0]).clone().requires_grad_()
        function = subject if op == "gradient" else subject.as_loss()
        value = function(inputs, *args[1:], **kwargs)
        return [value.detach(), *torch.autograd.grad(value, inputs)]
    return getattr(subject, op)(*args, **kwargs)


def find(name):
    prefix, _, last = name.rpartition(".")
    if prefix == "custom":
        return globals()[last]
    modules = {"": "lightmeter.metrics", "cost": "lightmeter.metrics.cost"}
    return getattr(importlib.import_module(modules.get(prefix, prefix)), last)


def decode(value, data):
    if isinstance(value, list):
        return [decode(item, data) for item in value]
    if not isinstance(value, dict):
        return float(value) if value in ("nan", "inf", "-inf") else value
    if "$tensor" in value or "$numpy" in value:
        entry = data[value.get("$tensor") or value["$numpy"]]
        array = np.array(decode(entry["values"], data), dtype=entry["dtype"])
        return torch.from_numpy(array) if "$tensor" in value else array
    if "$get" in value:
        return find(value["$get"])
    if "$new" in value:
        args, kwargs = decode(value.get("args", []), data), decode(value.get("kwargs", {}), data)
        built = find(value["$new"])(*args, **kwargs)
        for method, args, kwargs in decode(value.get("chain", []), data):
            built = getattr(built, method)(*args, **kwargs)
        return built
    if "$formula" in value:
        return Formula(value["$formula"])
    if "$expr" in value:
        return expression(value["$expr"], value.get("random", {}))
    return {key: decode(item, data) for key, item in value.items()}


class Formula:
    def __init__(self, text):
        self.text = text

    def __call__(self, parameters):
        return eval(self.text, {}, dict(parameters))


def expression(text, random):
    import sympy
    import sympy.stats

    def parse(source, known):
        names = compile(str(source), "case", "eval").co_names
        functions = {name: getattr(sympy, name) for name in ("exp", "log", "sqrt")}
        return sympy.sympify(source, {n: sympy.Symbol(n) for n in names} | functions | known)

    variables = {
        name: getattr(sympy.stats, distribution)(name, *(parse(p, {}) for p in parameters))
        for name, (distribution, *parameters) in random.items()
    }
    return parse(text, variables)


def assert_matches(got, want, rtol, atol):
    if isinstance(want, dict):
        assert isinstance(got, Mapping)
        assert list(got) == list(want)
        for key in want:
            assert_matches(got[key], want[key], rtol, atol)
    elif isinstance(want, str) and want not in ("nan", "inf", "-inf"):
        assert (got.name if isinstance(got, enum.Enum) else " ".join(str(got).split())) == want
    elif isinstance(want, list) and isinstance(got, list | tuple):
        for got_item, want_item in zip(got, want, strict=True):
            assert_matches(got_item, want_item, rtol, atol)
    else:
        got = np.asarray(got.detach() if isinstance(got, torch.Tensor) else got, dtype=float)
        want = np.array(decode(want, {}), dtype=float)
        assert got.shape == want.shape
        np.testing.assert_allclose(got, want, rtol=rtol, atol=atol)
