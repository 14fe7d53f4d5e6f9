"""What a graph says: the debug log, its errors, its repr and its reports."""

import re

import numpy as np
import pytest

import flowcore as flow
from flowcore import nn
from flowcore.runtime import executable
from tests.flowcore.support import Function, Train

X, Y = np.ones((4, 3), np.float32), np.array([0, 1, 1, 0])


class Inner(nn.Module):
    def forward(self, x, others, number):
        return x + others[0] * number, "text"


def test_the_io_check(capsys):
    class G(nn.Graph):
        def __init__(self):
            super().__init__()
            self.m = Inner()

        def build(self, x, pair, nothing, others):
            assert (type(pair), nothing, type(others)) == (flow.TensorTuple, None, list)
            return self.m(x, others, 2)[0], flow.TensorTuple(pair[::-1]), None, []

    graph, one = G(), flow.ones(2)
    graph.debug()
    total, pair, nothing, empty = graph(one, flow.TensorTuple([one, one * 5]), None, [one.numpy()])
    assert (total.tolist(), type(pair), pair[0].tolist(), nothing, empty) == (
        [3, 3],
        flow.TensorTuple,
        [5, 5],
        None,
        [],
    )
    eager, lazy = "tensor(..., size=(2,), dtype=float32)", "tensor(..., size=(2,), dtype=float32, is_lazy='True')"
    assert capsys.readouterr().out.splitlines() == [
        "(GRAPH:G_0:G) start building forward graph.",
        f"(INPUT:_G_0-input_0:{eager})",
        f"(INPUT:_G_0-input_1_0:{eager})",
        f"(INPUT:_G_0-input_1_1:{eager})",
        "[WARNING](INPUT:_G_0-input_2:<class 'NoneType'>)",
        f"(INPUT:_G_0-input_3_0:{eager})",
        "(MODULE:m:Inner())",
        f"(INPUT:_m-input_0:{lazy})",
        "[WARNING](INPUT:_m-input_1:<class 'list'>)",
        "[WARNING](INPUT:_m-input_2:<class 'int'>)",
        f"(OUTPUT:_m-output_0:{lazy})",
        "[WARNING](OUTPUT:_m-output_1:<class 'str'>)",
        f"(OUTPUT:_G_0-output_0:{lazy})",
        f"(OUTPUT:_G_0-output_1_0:{lazy})",
        f"(OUTPUT:_G_0-output_1_1:{lazy})",
        "[WARNING](OUTPUT:_G_0-output_2:<class 'NoneType'>)",
        "(GRAPH:G_0:G) end building forward graph.",
        "(GRAPH:G_0:G) start compiling and init graph runtime.",
        "(GRAPH:G_0:G) end compiling and init graph runtime.",
    ]
    Inner()(one, [one], 2)
    assert not capsys.readouterr().out
    assert G().name == "G_1"


def test_a_bad_leaf_is_named_on_whichever_call_it_comes(capsys):
    graph = Function(lambda x, y: (x, 1.5) if y is None else x)
    graph(X, X)
    for y, line in [(3, "INPUT:_{}-input_1:<class 'int'>"), (None, "OUTPUT:_{}-output_1:<class 'float'>")]:
        with pytest.raises(NotImplementedError) as caught:
            graph(X, y)
        assert "support.py:" in caught.value.__notes__[0]
        assert capsys.readouterr().out.splitlines() == [
            f"[ERROR]({line.format(graph.name)})",
            f"[ERROR](GRAPH:{graph.name}:Function) build forward graph got error: {NotImplementedError} {caught.value}",
        ]


def test_a_failure_to_compile_names_its_stage_and_passes(monkeypatch, tmp_path, capsys):
    graph = Function(flow.relu)
    with monkeypatch.context() as patch:
        patch.setenv("FLOW_CACHE", str(tmp_path))
        patch.setattr(executable, "compile_plan", lambda *arguments: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            graph(X)
    assert "compile and init graph runtime got error: <class 'ZeroDivisionError'>" in capsys.readouterr().out
    assert graph(-X).sum() == 0


def test_the_repr_is_a_tree():
    model = nn.Sequential(nn.Linear(3, 2, bias=False))
    model.register_buffer("count", flow.tensor(0))
    graph = Function(model)
    graph(X)
    assert repr(graph).replace(graph.name, "F").splitlines() == [
        "(GRAPH:F:Function)",
        "  (INPUT:_F-input_0:tensor(..., size=(4, 3), dtype=float32))",
        "  (MODULE:function:Sequential())",
        "    (BUFFER:function.count:tensor(..., size=(), dtype=int64))",
        "    (MODULE:function.0:Linear(in_features=3, out_features=2, bias=False))",
        "      (PARAMETER:function.0.weight:tensor(..., size=(2, 3), dtype=float32))",
        "  (OUTPUT:_F-output_0:tensor(..., size=(4, 2), dtype=float32, is_lazy='True'))",
    ]


def test_a_recompile_is_explained():
    step = Train(nn.Linear(3, 2))
    step(X, Y)
    assert step.explain() == "it was the first call"
    step(X[:2], Y[:2])
    assert step.explain() == "the shape of input_0 went from (4, 3) to (2, 3)"
    step.model.bias.requires_grad = False
    step(X, Y)
    assert step.explain() == "requires_grad changed"
    step.config.set_gradient_accumulation_steps(2)
    step(X, Y)
    assert step.explain() == "the config changed"


def test_a_profile_lists_the_kernels_and_changes_nothing(device):
    step = Train(nn.Sequential(nn.Linear(3, 40), nn.Dropout(), nn.Linear(40, 2)).to(device))
    with pytest.raises(RuntimeError, match="call it once"):
        step.profile()
    step(X[:, ::-1], Y)
    before = step.model[0].weight.tolist(), flow.get_rng_state()
    profile = step.profile()
    assert before == (step.model[0].weight.tolist(), flow.get_rng_state())
    assert all(kernel.seconds >= 0 for kernel in profile.kernels)
    assert sum(kernel.flops for kernel in profile.kernels) == 2 * 4 * (2 * 3 * 40 + 3 * 40 * 2)
    assert profile.arena_bytes > 0
    assert re.search(r"inner add.*\n(.*\n)*\d+ kernels, .* ms; temporaries .* MiB", repr(profile))


def test_the_graphviz_export_connects_inputs_variables_and_results():
    step = Train(nn.Sequential({'odd"name': nn.Linear(3, 2)}))
    step(X, Y)
    text = step.to_dot()
    nodes = dict(re.findall(r'^  (\w+) \[.*label="((?:[^"\\]|\\.)*)"\];$', text, re.MULTILINE))
    edges = re.findall(r"^  (\w+) -> (\w+)( \[style=dashed\])?;$", text, re.MULTILINE)
    assert len(nodes) + len(edges) + 2 == len(text.splitlines())
    assert {name for edge in edges for name in edge[:2]} == set(nodes)
    assert nodes["argument0"] == r"input_0\nfloat32[4, 3]"
    assert r"model.odd\"name.weight\nfloat32[2, 3]" in [nodes[to] for _, to, dashed in edges if dashed]
