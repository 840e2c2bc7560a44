"""The rows of activations, losses, initializers and reconstruction distributions."""

from typing import Any

from flatgrad.errors import FormatError, UnsupportedError
from flatgrad.formats.dl4j.schema import (
    CLASS,
    ClassCodec,
    ClassTable,
    Codec,
    FieldCodec,
    Json,
    Reading,
    Writing,
    choice,
    converted,
    get,
    implied,
    key,
    numbers,
    unwritten,
    written,
)
from flatgrad.functions import activations, initializers, keras_losses, losses
from flatgrad.layers.pretraining import reconstructions


def _note_rrelu(activation: activations.RReLU, writing: Writing) -> Json:
    if not activation.floor_at_inference:
        writing.note("DL4J predicts with RReLU as max(z, mean slope), not as a leaky rectifier")
    return {}


def _note_loss(loss: losses.Loss, writing: Writing) -> Json:
    writing.note(
        f"DL4J predicts the same, but has no {type(loss).__name__}: give it another loss before training there"
    )
    return {}


_SAME_NAME = "Identity Sigmoid ReLU6 SELU Swish Mish SoftPlus SoftSign Cube HardSigmoid RectifiedTanh RationalTanh"

ACTIVATIONS = ClassTable(
    "activation",
    "org.nd4j.linalg.activations.impl.Activation",
    activations.Activation,
    [
        *(ClassCodec(name, getattr(activations, name)) for name in _SAME_NAME.split()),
        ClassCodec("Softmax", activations.Softmax, [unwritten("axis")]),
        ClassCodec("TanH", activations.Tanh),
        ClassCodec("HardTanH", activations.HardTanh),
        ClassCodec("ReLU", activations.ReLU, numbers("max", "threshold", "negative_slope")),
        ClassCodec("LReLU", activations.LeakyReLU, numbers("alpha")),
        ClassCodec("ELU", activations.ELU, numbers("alpha")),
        ClassCodec("ThresholdedReLU", activations.ThresholdedReLU, numbers("theta")),
        ClassCodec("GELU", activations.GELU, [key("precise", "precise", bool)]),
        ClassCodec(
            "RReLU",
            activations.RReLU,
            [key("l", "lower"), key("u", "upper"), implied(floor_at_inference=True), written(_note_rrelu)],
        ),
    ],
)
ACTIVATION = key("activationFn", "activation", ACTIVATIONS)


def activation_named(name: str) -> Json:
    """The object for a name of DL4J's enumeration, or of its old files, such as "LEAKYRELU" or "TanH"."""
    spellings = {row.java.lower(): row.java for row in ACTIVATIONS.rows} | {"leakyrelu": "LReLU"}
    return {CLASS: ACTIVATIONS.prefix + spellings[name.lower()] if name.lower() in spellings else name}


def _activation_name(activation: Any, writing: Writing) -> str:
    row = ACTIVATIONS.row_of(activation)
    if row is None or activation != ACTIVATIONS.read(activation_named(row.java), Reading()):
        writing.note("DL4J computes with another activation, as this layer takes only its own with default settings")
    return "IDENTITY" if row is None else "LEAKYRELU" if row.java == "LReLU" else row.java.upper()


ACTIVATION_NAME = Codec(str, lambda name, reading: ACTIVATIONS.read(activation_named(name), reading), _activation_name)


def _read_weights(value: Any, reading: Reading) -> tuple[float, ...]:
    """Old files have a plain list."""
    return get(value if isinstance(value, dict) else {"data": value}, "data", tuple[float, ...])


def _write_weights(weights: tuple[float, ...], writing: Writing) -> Json:
    return {"dataType": writing.data_type, "shape": [1, len(weights)], "data": list(weights)}


_WEIGHTS = key("weights", "weights", Codec(Any, _read_weights, _write_weights))


def _losses(names: str, *parts: FieldCodec) -> list[ClassCodec]:
    return [ClassCodec(name, getattr(losses, name), parts) for name in names.split()]


LOSSES = ClassTable(
    "loss",
    "org.nd4j.linalg.lossfunctions.impl.Loss",
    losses.Loss,
    [
        *_losses("L1 L2 MSE MAE MAPE MSLE", _WEIGHTS),
        *_losses("MCXENT NegativeLogLikelihood SparseMCXENT", _WEIGHTS, key("softmaxClipEps", "clip_eps")),
        *_losses("BinaryXENT", _WEIGHTS, key("clipEps", "clip_eps")),
        *_losses("KLD Poisson Hinge SquaredHinge Wasserstein CosineProximity MultiLabel"),
        ClassCodec("KLD", keras_losses.ClippedKLD),
        ClassCodec("MSLE", keras_losses.ClippedMSLE, [_WEIGHTS]),
        ClassCodec("Poisson", keras_losses.PaddedPoisson),
        *_losses("FMeasure", *numbers("beta")),
        *_losses("MixtureDensity", key("mixtures", "mixtures", int), key("labelWidth", "width", int)),
        *(
            ClassCodec("MSE", python, [written(_note_loss, "weights", "delta", "level", "power")])
            for python in (
                losses.LogitCrossEntropy,
                losses.LogitBinaryXENT,
                losses.Huber,
                losses.LogCosh,
                losses.Quantile,
                losses.Tweedie,
                *(keras_losses.NormalizedXENT, keras_losses.FocalXENT, keras_losses.CategoricalHinge),
                *(keras_losses.ClippedBinaryXENT, keras_losses.FocalBinaryXENT, keras_losses.Tversky),
            )
        ),
    ],
)

LOSS_NAMES = {
    "MSE": "MSE",
    "L1": "L1",
    "L2": "L2",
    "XENT": "BinaryXENT",
    "MCXENT": "MCXENT",
    "SPARSE_MCXENT": "SparseMCXENT",
    "NEGATIVELOGLIKELIHOOD": "NegativeLogLikelihood",
    "COSINE_PROXIMITY": "CosineProximity",
    "HINGE": "Hinge",
    "SQUARED_HINGE": "SquaredHinge",
    "KL_DIVERGENCE": "KLD",
    "MEAN_ABSOLUTE_ERROR": "MAE",
    "MEAN_ABSOLUTE_PERCENTAGE_ERROR": "MAPE",
    "MEAN_SQUARED_LOGARITHMIC_ERROR": "MSLE",
    "POISSON": "Poisson",
    "WASSERSTEIN": "Wasserstein",
    "RECONSTRUCTION_CROSSENTROPY": "BinaryXENT",
    "SQUARED_LOSS": "MSE",
    "RMSE_XENT": "MSE",
    "EXPLL": "Poisson",
}
"""DL4J's enumeration of losses, as autoencoders use it."""

LOSS_NAME = Codec(
    str,
    lambda name, _: getattr(losses, LOSS_NAMES.get(name, "MSE"))(),
    lambda loss, writing: choice(LOSS_NAMES).write(type(loss).__name__, writing),
)

DISTRIBUTIONS = ClassTable(
    "distribution",
    "org.deeplearning4j.nn.conf.distribution.",
    initializers.Distribution,
    [
        ClassCodec("NormalDistribution GaussianDistribution", initializers.Normal, numbers("mean", "std")),
        ClassCodec("TruncatedNormalDistribution", initializers.TruncatedNormal, numbers("mean", "std")),
        ClassCodec("LogNormalDistribution", initializers.LogNormal, numbers("mean", "std")),
        ClassCodec("UniformDistribution", initializers.Uniform, numbers("lower", "upper")),
        ClassCodec("ConstantDistribution", initializers.Constant, numbers("value")),
        ClassCodec("OrthogonalDistribution", initializers.Orthogonal, numbers("gain")),
        ClassCodec(
            "BinomialDistribution",
            initializers.Binomial,
            [key("numberOfTrials", "trials", int), key("probabilityOfSuccess", "probability")],
        ),
    ],
    tag="type",
)

_INITIALIZERS = ClassTable(
    "initializer",
    "org.deeplearning4j.nn.weights.WeightInit",
    initializers.Initializer,
    [
        *(
            ClassCodec(
                name.title().replace("_", ""),
                initializers.Scheme,
                numbers("scale") if name.startswith("var_scaling") else [unwritten("scale")],
                only={"name": name},
            )
            for name in initializers.SCHEMES
        ),
        ClassCodec("Constant", initializers.Constant, numbers("value")),
        ClassCodec("Identity", initializers.IdentityMatrix, numbers("scale")),
    ],
)
FROM_DISTRIBUTION = _INITIALIZERS.prefix + "Distribution"


def _read_initializer(source: Json, reading: Reading) -> Any:
    try:
        if source.get(CLASS) == FROM_DISTRIBUTION:
            return DISTRIBUTIONS.read(get(source, "distribution", dict), reading)
        return _INITIALIZERS.read(source, reading)
    except (FormatError, UnsupportedError):
        return None  # the weights are in the file, so how they once started must not stop it from loading


def _write_initializer(initializer: Any, writing: Writing) -> Json:
    if _INITIALIZERS.row_of(initializer):
        return _INITIALIZERS.write(initializer, writing)
    if DISTRIBUTIONS.row_of(initializer):
        return {CLASS: FROM_DISTRIBUTION, "distribution": DISTRIBUTIONS.write(initializer, writing)}
    return initializer_named("XAVIER")


def initializer_named(name: str) -> Json:
    """The object for a name of DL4J's enumeration, such as "XAVIER_UNIFORM"."""
    return _write_initializer(initializers.INITIALIZERS.get(name.lower(), initializers.Scheme("xavier")), Writing())


INITIALIZER = Codec(dict, _read_initializer, _write_initializer)

_ENUMERATED = {name.upper(): known for name, known in initializers.INITIALIZERS.items() if name != "orthogonal"}

INITIALIZER_NAME = converted(
    str,
    _ENUMERATED.get,
    lambda initializer: next((name for name, known in _ENUMERATED.items() if known == initializer), "XAVIER"),
)


def _read_composite(source: Json, reading: Reading) -> dict[str, Any]:
    kinds = [RECONSTRUCTIONS.read(part, reading) for part in get(source, "reconstructionDistributions", list[dict])]
    return {"parts": list(zip(get(source, "distributionSizes", list[int]), kinds, strict=False))}


def _write_composite(composite: reconstructions.Composite, writing: Writing) -> Json:
    sizes = [size for size, _ in composite.parts]
    kinds = [RECONSTRUCTIONS.write(kind, writing) for _, kind in composite.parts]
    return {"distributionSizes": sizes, "reconstructionDistributions": kinds, "totalSize": sum(sizes)}


RECONSTRUCTIONS = ClassTable(
    "reconstruction distribution",
    "org.deeplearning4j.nn.conf.layers.variational.",
    reconstructions.Reconstruction,
    [
        ClassCodec("GaussianReconstructionDistribution", reconstructions.Gaussian, [ACTIVATION]),
        ClassCodec("BernoulliReconstructionDistribution", reconstructions.Bernoulli, [ACTIVATION]),
        ClassCodec("ExponentialReconstructionDistribution", reconstructions.Exponential, [ACTIVATION]),
        ClassCodec(
            "CompositeReconstructionDistribution",
            reconstructions.Composite,
            [FieldCodec(_read_composite, _write_composite, ("parts",))],
        ),
        ClassCodec(
            "LossFunctionWrapper", reconstructions.LossReconstruction, [ACTIVATION, key("lossFunction", "loss", LOSSES)]
        ),
    ],
)
