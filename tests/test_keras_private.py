"""The private names of Keras that the recorder uses: still there, and used in one module only."""

import ast
import re

import numpy as np
import pytest

from recorder import keras_private
from recorder.framework import keras, tf
from tests.support import ROOT


def test_a_tensor_names_the_call_that_made_it():
    gru = keras.layers.GRU(3, return_state=True)
    x, h = keras.Input((5, 4)), keras.Input((3,))
    first, second = gru(x), gru(x, initial_state=h)
    node = keras_private.node_of(second[1])
    assert node.operation is keras_private.operation_of(second[1]) is gru
    assert node.args[0] is x and node.kwargs["initial_state"] is h
    assert list(map(id, node.outputs)) == list(map(id, second))
    assert keras_private.node_of(second[0]).key == node.key != keras_private.node_of(first[0]).key


def test_a_tensor_carries_its_mask():
    x = keras.Input((5, 4))
    assert keras_private.mask_of(keras.layers.Masking()(x)).shape == (None, 5)
    assert keras_private.mask_of(x) is None


def test_a_layer_lists_those_within_it():
    inner = keras.layers.Embedding(3, 2)
    outer = keras.layers.TimeDistributed(keras.Sequential([inner]))
    assert keras_private.layers_within(outer) == [outer, outer.layer, inner]


OPERATIONS = {
    "NotEqual": lambda x: keras.ops.not_equal(x, 0),
    "Any": lambda x: keras.ops.any(x, axis=-1),
    "ExpandDims": lambda x: keras.ops.expand_dims(x, -1),
    "Squeeze": lambda x: keras.ops.squeeze(x, -1),
    "BroadcastTo": lambda x: keras.ops.broadcast_to(x, (2, 5, 3)),
    "Cast": lambda x: keras.ops.cast(x, "bool"),
    "ConvertToTensor": keras.ops.convert_to_tensor,
    "LogicalOr": lambda x: keras.ops.logical_or(x, x),
    "Concatenate": lambda x: keras.ops.concatenate([x, x], -1),
    "Add": lambda x: x + x,
    "Subtract": lambda x: x - x,
    "Multiply": lambda x: x * x,
    "OnesLike": keras.ops.ones_like,
    "ZerosLike": keras.ops.zeros_like,
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_the_operations_that_we_read_keep_their_names(name):
    y = OPERATIONS[name](keras.Input(batch_shape=(2, 5, 1)))
    assert keras_private.stock_operation_name(keras_private.operation_of(y)) == name


def test_a_layer_is_no_operation():
    assert not keras_private.stock_operation_name(keras.layers.Concatenate())


@pytest.mark.parametrize("argument", ["var_list", "var_names"])
def test_an_exclusion_from_weight_decay_shows(argument):
    optimizer = keras.optimizers.AdamW()
    assert not keras_private.excludes_from_weight_decay(optimizer)
    excluded = {"var_list": [keras.Variable([1.0])], "var_names": ["bias"]}
    optimizer.exclude_from_weight_decay(**{argument: excluded[argument]})
    assert keras_private.excludes_from_weight_decay(optimizer)


def test_rmsprop_keeps_a_velocity_and_a_momentum_for_each_variable():
    other, variable = keras.Variable([0.0]), keras.Variable([0.0])
    optimizer = keras.optimizers.RMSprop(0.1, rho=0.75, momentum=0.5)
    optimizer.apply([tf.constant([0.0]), tf.constant([4.0])], [other, variable])
    velocity = keras_private.rmsprop_velocity(optimizer, variable)
    momentum = keras_private.rmsprop_momentum(optimizer, variable)
    np.testing.assert_allclose(velocity.numpy(), [0.25 * 4**2], rtol=1e-6)
    np.testing.assert_allclose(momentum.numpy(), [0.1 * 4 / 2], rtol=1e-6)


def private_names(path):
    """The private attributes that a module reads, and those that it defines."""
    read, defined = set(), {"_replace"}  # a named tuple's, which is public
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        match node:
            case ast.FunctionDef(name=name) | ast.Attribute(attr=name, ctx=ast.Store()):
                defined.add(name)
            case ast.Attribute(attr=name):
                read.add(name)
            case ast.Call(ast.Name("getattr" | "hasattr"), [_, ast.Constant(name), *_]):
                read.add(name)
    return {name for name in read if re.match("_[a-z]", name)}, defined


def test_no_other_module_reads_a_private_name():
    modules = {path: private_names(path) for path in (ROOT / "recorder").rglob("*.py")}
    ours = set().union(*(defined for _, defined in modules.values()))
    users = [path for path, (read, _) in modules.items() if read - ours]
    assert users == [ROOT / "recorder/keras_private.py"]
