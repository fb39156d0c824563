"""ONNX files, held against the onnx package."""

import hashlib
import json
import random
from collections import Counter

import numpy as np
import onnx
import pytest
from arrays import DTYPES, described, listed, sample
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from support import run, run_json

NAMES = list(DTYPES)


def tensors(graph):
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    for node in graph.node:
        for attribute in node.attribute:
            if node.op_type == "Constant" and attribute.name == "value":
                yield node.output[0], attribute.t
            for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from tensors(inner)


def read_by_onnx(path):
    return {name: numpy_helper.to_array(tensor) for name, tensor in tensors(onnx.load(path).graph)}


def typed(array, name):
    data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor(name, data_type, array.shape, array.ravel(), raw=False)


def save(path, nodes=(), initializers=(), sparse=(), functions=(), **options):
    graph = helper.make_graph(nodes, "main", [], [], initializers, sparse_initializer=sparse)
    onnx.save(helper.make_model(graph, functions=list(functions)), path, **options)
    return path


def random_graph(rng, choose, prefix, depth):
    def tensor(name):
        shape = choose.choice([(), (0, 3), (1,), (7,), (3, 5), (2, 3, 4), (130, 257)])
        return choose.choice([typed, numpy_helper.from_array])(sample(rng, choose.choice(NAMES), shape), name)

    nodes = [helper.make_node("Constant", [], [f"{prefix}/c{at}"], value=tensor("")) for at in range(3)]
    if depth:
        branches = {side: random_graph(rng, choose, f"{prefix}.{side}", depth - 1) for side in ("then", "else")}
        nodes.append(helper.make_node("If", ["x"], ["y"], then_branch=branches["then"], else_branch=branches["else"]))
    return helper.make_graph(nodes, prefix, [], [], [tensor(f"{prefix}.w{at}") for at in range(6)])


@pytest.mark.parametrize("seed", range(6))
def test_random_models(tmp_path, seed):
    graph = random_graph(np.random.default_rng(seed), random.Random(seed), "g", seed % 3)
    path = tmp_path / "model.onnx"
    onnx.save(
        helper.make_model(graph),
        path,
        save_as_external_data=seed > 1,
        all_tensors_to_one_file=seed < 4,
        location="model.data",
        size_threshold=48,
        convert_attribute=seed < 4,
    )
    assert listed(tmp_path) == described(read_by_onnx(path))


@pytest.mark.parametrize("name", ["int4", "uint4", "float4_e2m1fn", "int2", "uint2"])
def test_an_odd_count_of_narrow_values_is_whole_in_every_command(tmp_path, name):
    array = sample(np.random.default_rng(1), name, (3, 5))
    array[-1, -1] = 1
    wanted = array.astype(np.float32)
    path = save(tmp_path / "a.onnx", initializers=[numpy_helper.from_array(array, "w"), typed(array, "t")])
    out = tmp_path / "out.safetensors"
    run("convert", path, out)
    for source in (path, out):
        assert run_json("get", source, "w") == run_json("get", source, "t") == wanted.tolist()
        assert run_json("get", source, "w[1:, 3]") == wanted[1:, 3].tolist()
        assert run_json("stats", source, "w")["tensors"][0]["mean"] == pytest.approx(wanted.mean())
    run("report", path, "-o", tmp_path / "page.html")
    array[-1, -1] = 0
    other = save(tmp_path / "b.onnx", initializers=[numpy_helper.from_array(array, "w")])
    assert json.loads(run("diff", path, other, "w", "--json", code=1).stdout)["changed"][0]["max_abs"] == 1


def test_sparse_tensors_numbers_functions_and_repeated_names(tmp_path):
    values = numpy_helper.from_array(np.array([1.5, -2], np.float32), "flat")
    flat = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array([1, 5])), [2, 3])
    by_axis = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array([[0, 1], [1, 2]])), [2, 3])

    def constant(name, **value):
        return helper.make_node("Constant", [], [name], **value)

    def branch(number):
        return helper.make_graph([constant("twice", value_int=number)], "branch", [], [])

    nodes = [
        constant("by_axis", sparse_value=by_axis),
        constant("floats", value_floats=[0.5, 2.0]),
        constant("ints", value_ints=[-1, 300]),
        helper.make_node("If", ["x"], ["y"], else_branch=branch(1), then_branch=branch(2)),
    ]
    function = helper.make_function("own", "Half", [], ["half"], [constant("half", value_float=0.5)], [])
    path = save(tmp_path / "model.onnx", nodes, sparse=[flat], functions=[function])
    dense = np.array([[0, 1.5, 0], [0, 0, -2]], np.float32)
    wanted = {"flat": dense, "by_axis": dense, "floats": np.float32([0.5, 2]), "ints": np.int64([-1, 300])}
    wanted |= {"twice": np.int64(1), "then_branch/twice": np.int64(2), "half": np.float32(0.5)}
    assert listed(path) == described(wanted)


def test_a_tensor_with_too_few_values_is_named(tmp_path):
    tensor = helper.make_tensor("short", TensorProto.INT32, [3], [1000, 2000, 3000])
    tensor.dims[0] = 4
    said = run("check", save(tmp_path / "model.onnx", initializers=[tensor]), code=1).stdout
    assert "short" in said and "needs 4 numbers" in said


def test_training_graphs_are_not_left_out_in_silence(tmp_path):
    model = onnx.load(save(tmp_path / "model.onnx", initializers=[numpy_helper.from_array(np.ones(2), "w")]))
    model.training_info.add().algorithm.initializer.append(numpy_helper.from_array(np.ones(1), "rate"))
    onnx.save(model, tmp_path / "model.onnx")
    assert "training_info" in run("ls", tmp_path / "model.onnx").stderr


def test_external_values_that_start_like_a_pickle_are_no_checkpoint(tmp_path):
    array = np.frombuffer(b"\x80\x02cos\nsystem\n." + bytes(2034), np.uint8)
    options = {"save_as_external_data": True, "all_tensors_to_one_file": False}
    save(tmp_path / "model.onnx", initializers=[numpy_helper.from_array(array, "weight")], **options)
    assert listed(tmp_path)["weight"][2] == hashlib.sha256(array).hexdigest()
    run("check", tmp_path, "--strict")


@pytest.mark.parametrize(
    ("repository", "name"),
    [
        ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
        ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    ],
)
def test_published_models(repository, name):
    path = hf_hub_download(repository, name)
    assert listed(path) == described(read_by_onnx(path))
    model, graph = onnx.load(path), run_json("info", path)["graph"]
    assert graph["opsets"] == {opset.domain or "ai.onnx": opset.version for opset in model.opset_import}
    assert [port["name"] for port in graph["inputs"]] == [port.name for port in model.graph.input]
    assert [port["name"] for port in graph["outputs"]] == [port.name for port in model.graph.output]
    assert Counter(graph["operators"]) == Counter(node.op_type for node in model.graph.node)
