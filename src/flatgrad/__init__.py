"""flatgrad: neural networks on three flat vectors, in the design of Deeplearning4j."""

import importlib
from typing import Any

__version__ = "0.1.0"

_EXPORTS = {
    "errors": "ConfigurationError DataError FlatgradError FlatgradWarning FormatError MissingExtraError ShapeError TrainingError UnsupportedError",
    "data.batching": "Batch",
    "network.base": "Network",
    "network.callback": "Callback History",
    "network.networks": "ComputationGraph MultiLayerNetwork",
    "network.updaters": "ComputationGraphUpdater MultiLayerUpdater",
    "updaters.rules": "AMSGrad AdaBelief AdaDelta AdaGrad AdaMax Adam Nadam Nesterovs NoOp RmsProp Sgd Updater",
    "updaters.schedules": "CycleSchedule ExponentialSchedule FixedSchedule InverseSchedule MapSchedule PolySchedule RampSchedule Schedule SigmoidSchedule StepSchedule",
    "updaters.constraints": "MaxNorm MinMaxNorm NonNegative UnitNorm",
    "params": "ParamSpec",
    "layers.base": "Flow Layer Vertex",
    "layers.noise": "AlphaDropout BernoulliDropout DropConnect GaussianDropout GaussianNoise SpatialDropout WeightNoise",
    "layers.dense": "ActivationLayer Dense Dropout ElementWiseMultiplication",
    "layers.output": "Cnn3DLoss CnnLoss LossLayer Output RnnLoss RnnOutput",
    "layers.embedding": "Embedding EmbeddingSequence",
    "layers.batch_norm": "BatchNormalization",
    "layers.prelu": "PReLU",
    "layers.frozen": "Frozen",
    "layers.reshape": "Flatten Unflatten",
    "layers.combine": "Add Average Maximum Merge Multiply Subtract",
    "layers.convolution": "Conv1D Conv2D Conv3D Deconv2D Deconv3D DepthwiseConv2D SeparableConv2D",
    "layers.pooling": "AvgPool1D AvgPool2D AvgPool3D GlobalPool MaxPool1D MaxPool2D MaxPool3D PNormPool1D PNormPool2D",
    "layers.resize": "Cropping1D Cropping2D Cropping3D SpaceToBatch SpaceToDepth Upsampling1D Upsampling2D Upsampling3D ZeroPadding1D ZeroPadding2D ZeroPadding3D",
    "layers.response_norm": "LocalResponseNormalization",
    "layers.center_loss": "CenterLossOutput",
    "layers.vertices": "L2Distance L2Normalize PoolHelper Reshape Scale Shift Stack StopGradient Subset Unstack",
    "layers.recurrent": "GravesBidirectionalLSTM GravesLSTM LSTM SimpleRnn",
    "layers.sequence": "Bidirectional LastTimeStep MaskLayer MaskZero RepeatVector TimeDistributed",
    "layers.sequence_vertices": "CnnToRnn Composed DuplicateToTimeSeries FeedForwardToRnn LastStep ReverseTimeSeries RnnToCnn RnnToFeedForward",
    "layers.attention": "LearnedSelfAttention RecurrentAttention SelfAttention",
    "layers.autoencoder": "AutoEncoder",
    "layers.variational": "VariationalAutoencoder",
    "data.normalizers": "ImageScaler MinMaxScaler MultiNormalizer Standardizer",
    "network.profiling": "profile",
    "data.tables.predicting": "predict_table",
    "network.transfer": "Transfer",
    "training.callbacks": "Checkpoint EarlyStopping Progress TensorBoard UpdateRatios",
    "training.evaluation": "evaluate",
    "training.report": "write_report",
    "formats.dl4j": "load save",
    "formats.nd4j": "read_array write_array",
    "formats.datasets": "load_dataset",
    "formats.normalizers": "load_normalizer",
    "formats.limits": "Limits",
    "formats.onnx": "to_onnx",
    "formats.torch": "from_torch to_torch",
    "distributed.message": "ParameterVector",
}
_MODULES = {
    "activations": "functions.activations",
    "losses": "functions.losses",
    "initializers": "functions.initializers",
    "expr": "expr",
    "reconstructions": "layers.reconstruction",
}

__all__ = [*" ".join(_EXPORTS.values()).split(), *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"flatgrad.{_MODULES[name]}")
    for module, names in _EXPORTS.items():
        if name in names.split():
            return getattr(importlib.import_module(f"flatgrad.{module}"), name)
    raise AttributeError(name)
