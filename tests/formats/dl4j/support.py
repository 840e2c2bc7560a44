"""Ways to save, edit and run model files."""

import io
import json
import warnings
import zipfile

import numpy as np

import flatgrad as fg

LAYERS = "org.deeplearning4j.nn.conf.layers."


def saved(net, **options):
    """A network's file, whatever `save` warns of."""
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fg.FlatgradWarning)
        fg.save(net, file, **options)
    return file.getvalue()


def entries(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            if content is not None:
                archive.writestr(name, json.dumps(content) if isinstance(content, dict) else content)
    return file.getvalue()


def configuration(data):
    return json.loads(entries(data)["configuration.json"])


def as_from_java(data, document=None, **others):
    """The file without flatgrad's own entry, and perhaps with another configuration."""
    changes = {"flatgrad.json": None} | ({"configuration.json": document} if document else {})
    return zipped(entries(data) | changes | others)


def array_bytes(array):
    file = io.BytesIO()
    fg.write_array(array, file)
    return file.getvalue()


def small_network(**options):
    layers = [fg.Dense(4, "tanh"), fg.Output(3)]
    return fg.MultiLayerNetwork(layers, (5,), **{"updater": fg.Adam(0.01), "seed": 1} | options)


def random_inputs(net, rows=3, size=6, seed=0):
    """Features for every input, with `size` wherever the network leaves one open."""
    rng = np.random.default_rng(seed)
    shapes = {name: [size if n is None else n for n in net.shape_of(name)] for name in net.graph.inputs}
    return {name: rng.uniform(0, 1, (rows, *shape)) for name, shape in shapes.items()}


def outputs(net, x):
    result = net.predict(x, normalize=False)
    return result if isinstance(result, dict) else {net.graph.outputs[0]: result}
